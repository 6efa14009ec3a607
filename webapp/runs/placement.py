"""The queue of runs: by priority, and each together with its learner's nodes and its first collector."""

from collections.abc import Iterator, Sequence
from datetime import timedelta
from itertools import count

from django.db.models import Max
from django.utils import timezone

from webapp.jobs.models import ACTIVE, Job, Status
from webapp.jobs.needs import needs_of
from webapp.runs.models import Part, Run
from webapp.workers.pool import Grant, Pool
from webapp.workers.scheduler import assign, show, unplace_unbegun

COLLECTOR_PATIENCE = timedelta(hours=1)


class RunPlacement:
    models: tuple[type[Job], ...] = (Run, Part)

    def take_back(self, up: list[str]) -> None:
        reserved = Part.objects.filter(status=Status.QUEUED)
        stranded = reserved.exclude(worker__in=up).filter(run__status=Status.QUEUED)
        Run.objects.filter(pk__in=stranded.values("run"), status=Status.QUEUED).update(worker="", devices=[])
        unplace_unbegun(Run, up)
        for part in reserved.select_for_update(skip_locked=True, of=["self"]).select_related("run"):
            run = part.run
            is_awaited = run.status == Status.QUEUED and run.worker and part.run_attempt > run.attempt
            if part.worker not in up or not (is_awaited or part.may_begin()):
                if part.role == Part.Role.NODE and part.may_begin():
                    Run.objects.select_for_update().get(pk=run.pk).requeue_without(part.worker)
                part.delete()

    def place(self, pool: Pool) -> None:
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
        show(run, queue_position=place, phase=f"Number {place} in the queue. {pool.why_not(needs)}")
        return
    run.queue_position, run.lacks_collector = None, False
    assign(run, grants[0])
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
        if run.lacks_collector:
            show(run, lacks_collector=False, phase="Training")
        return
    pool.hold_for(needs)
    show(run, lacks_collector=True, phase=f"It has no collector. {pool.why_not(needs)}")
    last_end = run.parts.aggregate(last=Max("ended_at"))["last"]
    since = max(filter(None, [last_end, run.attempt_started_at]))
    if timezone.now() - since > COLLECTOR_PATIENCE:
        run.add_notice(f"It was paused at step {run.step}, after an hour without any collector.")
        show(run, requested=Status.PAUSED)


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
    assign(Part(run=run, run_attempt=_attempt(run), role=role, number=number), grant)


def _unchanged(run: Run) -> Run | None:
    """The run, locked, unless a user or its worker has just moved it on."""
    same = Run.objects.filter(pk=run.pk, status=run.status, attempt=run.attempt, requested="")
    return same.select_for_update().first()
