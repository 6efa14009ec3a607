"""Both ends of the trainer's `CollectorLink`, in Postgres."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from django.conf import settings

from rollouts import types
from rollouts.collection.queue import Ticket
from rollouts.collection.revisits import Revisits
from rollouts.engines.weights import Weights
from rollouts.redaction import Redactor
from rollouts.runtime.wake_up import WakeUp
from trainer.store.base import EvalRecord
from webapp.execution.postgres import admission
from webapp.execution.postgres.store import PostgresStore
from webapp.jobs.database_thread import patiently
from webapp.jobs.lease import Lease, LeaseLost
from webapp.jobs.wake_ups import wake
from webapp.runs.models import Handover, Part, Run
from webapp.trajectories.models import Group


class PostgresCollectorLink:
    def __init__(self, lease: Lease[Run]) -> None:
        self._lease, self._lost = lease, 0
        self.changed = WakeUp()

    @patiently
    def record_revision(self, revision: str | None) -> None:
        self._lease.update(model_revision=revision or "")

    @patiently
    def invite(self, address: str) -> None:
        self._hand_over(leader_address=address)

    @patiently
    def publish(self, weights: Weights) -> None:
        # Workers may mount the home in different places.
        folder = str(Path(weights.folder or "").relative_to(settings.COPPICE_HOME))
        self._hand_over(weights={**vars(weights), "folder": folder})

    @patiently
    def request_evaluation(self) -> None:
        self._hand_over(evaluation_due=True, evaluator=None)

    @patiently
    def awaits_evaluation(self) -> bool:
        return Handover.objects.filter(run=self._lease.job_id, evaluation_due=True).exists()

    @patiently
    def census(self) -> dict[str, int]:
        run = Run(pk=self._lease.job_id, attempt=self._lease.attempt)
        before, self._lost = (
            self._lost,
            run.groups.filter(attempt=run.attempt, status=Group.Status.LOST).count(),
        )
        return {"collectors": admission.collectors_at_work(run), "groups_lost": self._lost - before}

    def _hand_over(self, **fields: object) -> None:
        with self._lease.writing() as run:
            Handover.objects.update_or_create(run=run, defaults={"attempt": run.attempt, **fields})
            wake(run.pk, "collectors")


class CollectorStore(PostgresStore):
    """Its writes need both its own lease and its learner's."""

    def __init__(self, own: Lease[Part], run: Lease[Run], redact: Redactor | None = None) -> None:
        super().__init__(run, redact)
        self._own = own
        self._handover = Handover.objects.filter(run=run.job_id, attempt=run.attempt)
        self.changed = WakeUp()

    @contextmanager
    def _writing(self) -> Iterator[Run]:
        with self._own.writing(), self._lease.writing() as run:
            yield run

    @patiently
    def admit(self, limit: int, version: int, revisits: Revisits | None = None) -> list[Ticket]:
        with self._writing() as run:
            return admission.admit(run, limit, version, revisits, self._own.job_id)

    async def finish(self, group: types.Group) -> None:
        await self._finish(group)
        self.changed.notify()  # Its share may now have room.

    @patiently
    def _finish(self, group: types.Group) -> None:
        # Without the run's row, so that collectors store side by side. A run that ends closes its open groups.
        with self._own.writing():
            if not self._store_if_open(group):
                raise LeaseLost("The run has moved on.")
            wake(self._lease.job_id, "learner")

    @patiently
    def published(self) -> Weights | None:
        if not (fields := self._handover.values_list("weights", flat=True).first()):
            return None
        return Weights(**{**fields, "folder": Path(settings.COPPICE_HOME) / fields["folder"]})

    @patiently
    def record_version(self, version: int) -> None:
        with self._own.writing() as part:
            if part.version is None:
                part.change(version=version, phase="Sampling")
            else:  # No event: viewers learn of each step anyway.
                Part.objects.filter(pk=part.pk).update(version=version)

    @patiently
    def claim_evaluation(self, version: int) -> bool:
        unclaimed = self._handover.filter(evaluation_due=True, evaluator=None, weights__version=version)
        if not unclaimed.exists():
            return False
        with self._writing():
            return bool(unclaimed.update(evaluator=self._own.job_id))

    @patiently
    def record_evaluation(self, record: EvalRecord) -> None:
        with self._storing_evaluation(record) as run:
            self._handover.update(evaluation_due=False, evaluator=None)
            self._own.update(phase="Sampling")
            wake(run.pk, "learner")

    @patiently
    def set_phase(self, phase: str) -> None:
        self._own.update(phase=self._redact(phase))
