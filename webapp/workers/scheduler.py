"""Gives devices to waiting jobs, and tells the rest their place. Any process may call it, at any time."""

import logging
import threading
from collections.abc import Iterator
from typing import Any, Protocol

from django.db import DatabaseError, connection, transaction

from webapp.accounts.models import User
from webapp.jobs.dispatch import WAITING, dispatch
from webapp.jobs.lease import J
from webapp.jobs.models import ACTIVE, Job, Status, job_models
from webapp.jobs.transactions import bounded_transaction
from webapp.projects import audit
from webapp.workers.models import Worker
from webapp.workers.pool import Grant, Pool

logger = logging.getLogger(__name__)
SCHEDULER_LOCK = 0xC0991CE


class Placement(Protocol):
    """Places jobs that need devices together, or in an order of their own. All other jobs come first."""

    models: tuple[type[Job], ...]

    def take_back(self, up: list[str]) -> None:
        """Frees devices that were given to jobs which will now never begin on them. `up` names the live workers."""

    def place(self, pool: Pool) -> None: ...


placements: dict[str, Placement] = {}
"""By app label. Each app adds its own when it is ready."""
_this_thread = threading.local()


def schedule_soon() -> None:
    """Once the transaction commits. If that fails, the workers' next round makes up for it."""

    attempts_before = getattr(_this_thread, "attempts", 0)

    def attempt() -> None:
        if getattr(_this_thread, "attempts", 0) != attempts_before:
            return  # One round serves all that a transaction has changed.
        _this_thread.attempts = attempts_before + 1
        try:
            schedule()
        except DatabaseError as error:
            logger.warning("Waiting jobs could not be placed: %s", error)

    transaction.on_commit(attempt)


def queue_job(model: type[J], user: User, **fields: Any) -> J:
    """Creates a job on a user's behalf. The caller has a transaction."""
    job = model._default_manager.create(created_by=user, phase=WAITING, **fields)
    schedule_soon()
    return audit.note("create", job)


def known_pool() -> Pool:
    return Pool([worker.machine() for worker in Worker.objects.all()])


def active_jobs() -> Iterator[Job]:
    """Those that hold devices."""
    for model in job_models():
        yield from model._default_manager.filter(status__in=ACTIVE).exclude(worker="").order_by("id")


@bounded_transaction()
def schedule() -> None:
    with connection.cursor() as cursor:
        cursor.execute("SET LOCAL lock_timeout = '20s'")
        cursor.execute("SELECT pg_advisory_xact_lock(%s)", [SCHEDULER_LOCK])
    machines = [worker.machine() for worker in Worker.objects.all()]
    up = [machine.name for machine in machines if machine.is_up]
    plain = [model for model in job_models() if not any(model in each.models for each in placements.values())]
    for model in plain:
        unplace_unbegun(model, up)
    for placement in placements.values():
        placement.take_back(up)
    placed = list(active_jobs())
    for job in placed:
        _wake(job)  # Again, since a wake-up may have been lost.
    pool = Pool(machines, (device for job in placed for device in job.devices))
    for model in plain:
        unplaced = model._default_manager.filter(status=Status.QUEUED, worker="")
        for job in unplaced.order_by("id").select_for_update():
            if grants := pool.take([job.need()]):
                assign(job, grants[0])
            else:
                show(job, phase=pool.why_not([job.need()]))
                pool.hold_for([job.need()])
    for placement in placements.values():
        placement.place(pool)


def unplace_unbegun(model: type[Job], up: list[str]) -> None:
    unbegun = model._default_manager.filter(status=Status.QUEUED)
    unbegun.exclude(worker__in=[*up, ""]).update(worker="", devices=[])


def _wake(job: Job) -> None:
    if job.status == Status.QUEUED and job.may_begin():
        dispatch(job)


def assign(job: Job, grant: Grant) -> None:
    job.worker, job.devices, job.phase = grant.worker, grant.devices, f"Starting on {grant.worker}"
    job.save()
    job.announce()
    _wake(job)


def show(job: Job, **fields: object) -> None:
    if any(getattr(job, name) != value for name, value in fields.items()):
        job.change(**fields)
