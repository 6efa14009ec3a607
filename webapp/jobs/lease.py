"""A lease says which attempt may write to a job. It is timed by the database's clock alone."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Generic, Self, TypeVar

from django.db.models import QuerySet
from django.db.models.functions import Now
from django.utils import timezone

from rollouts.errors import CoppiceError
from webapp.jobs.models import Job, Status
from webapp.jobs.timing import LEASE as LEASE
from webapp.jobs.transactions import bounded_transaction

J = TypeVar("J", bound=Job)


class LeaseLost(CoppiceError):
    """The job has lapsed, ended or moved on to another attempt."""


@dataclass(frozen=True)
class Lease(Generic[J]):
    model: type[J]
    job_id: int
    attempt: int

    @classmethod
    def take(cls, model: type[J], job_id: int, worker: str = "") -> Self | None:
        """None unless the job is queued on this worker, as when a task is delivered twice or late."""
        with bounded_transaction():
            queued = model._default_manager.filter(pk=job_id, status=Status.QUEUED, worker=worker)
            job = queued.select_for_update().first()
            if job is None or not job.may_begin():
                return None
            job.status, job.phase, job.attempt_started_at = Status.RUNNING, "Starting", timezone.now()
            job.attempt += 1
            job.started_at = job.started_at or job.attempt_started_at
            job.lease_expires_at = Now() + LEASE
            job.save()
            job.announce()
        return cls(model, job_id, job.attempt)

    def _job(self) -> QuerySet[J]:
        return self.model._default_manager.filter(
            pk=self.job_id, attempt=self.attempt, status=Status.RUNNING, lease_expires_at__gt=Now()
        )

    def is_held(self) -> bool:
        return self._job().exists()

    @contextmanager
    def writing(self) -> Iterator[J]:
        """A transaction that holds the job's row. Every write of an attempt goes through one."""
        with bounded_transaction():
            job = self._job().select_for_update().first()
            if job is None:
                raise LeaseLost(f"Attempt {self.attempt} no longer holds its lease.")
            yield job

    def renew(self) -> str:
        """Extends the lease, and returns the status that the job is asked to take, if any."""
        with self.writing() as job:
            self._job().update(lease_expires_at=Now() + LEASE)
            return job.asked_for()

    def update(self, **fields: Any) -> None:
        with self.writing() as job:
            job.change(**fields)
