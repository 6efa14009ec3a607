"""Gives devices to waiting jobs, and tells the rest their place. Any process may call it, at any time."""

import logging
from collections.abc import Iterator, Sequence
from datetime import timedelta
from itertools import count

from django.db import DatabaseError, connection, transaction
from django.db.models import Max
from django.utils import timezone

from webapp.jobs.dispatch import dispatch
from webapp.jobs.models import ACTIVE, Job, Status, job_models
from webapp.jobs.needs import needs_of
from webapp.jobs.transactions import bounded_transaction
from webapp.runs.models import Part, Run
from webapp.runs.parts import requeue_without
from webapp.workers.models import Worker
from webapp.workers.pool import Grant, Pool

logger = logging.getLogger(__name__)
SCHEDULER_LOCK = 0xC0991CE
NO_COLLECTOR = "It has no collector"
COLLECTOR_PATIENCE = timedelta(hours=1)


def schedule_soon() -> None:
    """Once the transaction commits. If that fails, the workers' next round makes up for it."""

    def attempt() -> None:
        try:
            schedule()
        except DatabaseError as error:
            logger.warning("Waiting jobs could not be placed: %s", error)

    transaction.on_commit(attempt)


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
    _take_back([machine.name for machine in machines if machine.is_up])
    placed = list(active_jobs())
    for job in placed:
        _wake(job)  # Again, since a wake-up may have been lost.
    pool = Pool(machines, (device for job in placed for device in job.devices))
    for model in (each for each in job_models() if each not in (Run, Part)):
        unplaced = model._default_manager.filter(status=Status.QUEUED, worker="")
        for job in unplaced.order_by("id").select_for_update():
            if grants := pool.take([job.need()]):
                _assign(job, grants[0])
            else:
                _show(job, phase=pool.why_not([job.need()]))
                pool.hold_for([job.need()])
    _place_runs(pool)


def _wake(job: Job) -> None:
    if job.status == Status.QUEUED and job.may_begin():
        dispatch(job)


def _take_back(up: list[str]) -> None:
    """Frees devices that were given to jobs which will now never begin on them."""
    reserved = Part.objects.filter(status=Status.QUEUED)
    stranded = reserved.exclude(worker__in=up).filter(run__status=Status.QUEUED)
    Run.objects.filter(pk__in=stranded.values("run"), status=Status.QUEUED).update(worker="", devices=[])
    for model in (each for each in job_models() if each is not Part):
        unbegun = model._default_manager.filter(status=Status.QUEUED)
        unbegun.exclude(worker__in=[*up, ""]).update(worker="", devices=[])
    for part in reserved.select_for_update(skip_locked=True, of=["self"]).select_related("run"):
        is_awaited = (
            part.run.status == Status.QUEUED and part.run.worker and part.run_attempt > part.run.attempt
        )
        if part.worker not in up or not (is_awaited or part.may_begin()):
            if part.role == Part.Role.NODE and part.may_begin():
                requeue_without(part, Run.objects.select_for_update().get(pk=part.run_id))
            part.delete()


def _place_runs(pool: Pool) -> None:
    active = Run.objects.filter(status__in=ACTIVE, requested="").order_by("-priority", "id")
    runs = [run for run in active if not run.worker or run.is_separate]
    for run in runs:
        if run.status == Status.RUNNING and run.is_separate and not _collectors(run):
            _rescue(run, pool)
    places = count(1)
    for run in runs:
        if run.status == Status.QUEUED and not run.worker:
            _start(run, pool, places)
        elif run.is_separate:
            _add_collectors(run, pool)


def _start(stale: Run, pool: Pool, places: Iterator[int]) -> None:
    if not (run := _unchanged(stale)):
        return
    needs = needs_of(run.parsed_config())
    if not (grants := pool.take(needs)):
        pool.hold_for(needs)
        place = next(places)
        _show(run, queue_position=place, phase=f"Number {place} in the queue. {pool.why_not(needs)}")
        return
    run.queue_position = None
    _assign(run, grants[0])
    for number, (need, grant) in enumerate(zip(needs[1:], grants[1:], strict=True), 1):
        _add_part(run, *((Part.Role.NODE, number) if need.is_node else (Part.Role.COLLECTOR, 1)), grant)
    if run.is_separate:
        _add_collectors(run, pool)


def _rescue(stale: Run, pool: Pool) -> None:
    """A learner without any collector idles its devices, so it goes before every queued run."""
    if not (run := _unchanged(stale)):
        return
    needs = needs_of(run.parsed_config())[-1:]
    if grants := pool.take(needs):
        _add_part(run, Part.Role.COLLECTOR, 1, grants[0])
        if run.phase.startswith(NO_COLLECTOR):
            _show(run, phase="Training")
        return
    pool.hold_for(needs)
    _show(run, phase=f"{NO_COLLECTOR}. {pool.why_not(needs)}")
    last_end = run.parts.aggregate(last=Max("ended_at"))["last"]
    since = max(filter(None, [last_end, run.attempt_started_at]))
    if timezone.now() - since > COLLECTOR_PATIENCE:
        run.add_notice(f"It was paused at step {run.step}, after an hour without any collector.")
        _show(run, requested=Status.PAUSED)


def _add_collectors(run: Run, pool: Pool) -> None:
    need, present = needs_of(run.parsed_config())[-1], _collectors(run)
    for number in range(1, run.config["collectors"] + 1):
        if number not in present:
            if not (grants := pool.take([need])):
                return
            _add_part(run, Part.Role.COLLECTOR, number, grants[0])


def _collectors(run: Run) -> Sequence[int]:
    own = run.parts.filter(role=Part.Role.COLLECTOR, status__in=ACTIVE, run_attempt=_attempt(run))
    return list(own.values_list("number", flat=True))


def _attempt(run: Run) -> int:
    return run.attempt + (run.status == Status.QUEUED)


def _add_part(run: Run, role: str, number: int, grant: Grant) -> None:
    _assign(Part(run=run, run_attempt=_attempt(run), role=role, number=number), grant)


def _unchanged(run: Run) -> Run | None:
    """The run, locked, unless a user or its worker has just moved it on."""
    same = Run.objects.filter(pk=run.pk, status=run.status, attempt=run.attempt, requested="")
    return same.select_for_update().first()


def _assign(job: Job, grant: Grant) -> None:
    job.worker, job.devices, job.phase = grant.worker, grant.devices, f"Starting on {grant.worker}"
    job.save()
    job.announce()
    _wake(job)


def _show(job: Job, **fields: object) -> None:
    if any(getattr(job, name) != value for name, value in fields.items()):
        job.change(**fields)
