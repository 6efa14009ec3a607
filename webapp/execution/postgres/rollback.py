"""Takes a run's records back to its latest checkpoint, which is where a new attempt begins."""

import logging
import shutil
from collections import Counter
from collections.abc import Iterator
from typing import TypeVar

from django.db.models import F, Model, Q, QuerySet

from rollouts.errors import CoppiceError
from trainer.config.changes import Effect
from trainer.store.integrity import damage_of
from webapp.execution.postgres.retention import RESUMABLE, harmlessly, tidy_checkpoints
from webapp.insights.behaviours.watcher import forget_after
from webapp.insights.models import Finding, Tally
from webapp.jobs.lease import Lease
from webapp.runs.models import Checkpoint, Event, Run, emit
from webapp.trajectories.models import GIVEN_BACK, Call, Group, Rollout

logger = logging.getLogger(__name__)
EVENTS_OF_A_STEP = ("step", "sample", "eval", "finding")
ROWS_PER_BATCH = 500
M = TypeVar("M", bound=Model)


def resume(lease: Lease[Run]) -> Checkpoint | None:
    """Returns the checkpoint to go on from. Its row is written last, so one that has a row is complete."""
    latest = list(Checkpoint.objects.filter(run=lease.job_id).order_by("-step")[:RESUMABLE])
    if lease.attempt == 1:
        return next(iter(latest), None)
    checkpoint, damaged = _first_whole(latest)
    step = checkpoint.step if checkpoint else 0
    with lease.writing() as run:
        undone = run.step - step
        for each, problem in damaged.items():
            run.checkpoints.filter(pk=each.pk).update(superseded=True)
            run.add_notice(problem)
            emit(run.pk, ("checkpoints_removed", {"ids": [each.pk]}))
        # Retention may have deleted the rollouts of steps that a damaged checkpoint had saved.
        supersede_after(run, step, reuse=not (damaged or run.config["deterministic"]))
        notice = _notice(run, undone)
        run.add_notice(notice)
        event = {"step": step, "checkpoint": checkpoint and checkpoint.pk, "superseded_steps": undone}
        emit(run.pk, ("resumed", {"attempt": run.attempt, **event}))
    logger.warning(notice)
    clear_superseded(lease)
    with harmlessly():
        tidy_checkpoints(lease)
    for attempt in range(1, lease.attempt):  # One that woke up after its lease may have published more.
        shutil.rmtree(run.weights_folder_of(attempt), ignore_errors=True)
    return checkpoint


def _first_whole(latest: list[Checkpoint]) -> tuple[Checkpoint | None, dict[Checkpoint, str]]:
    """And what is wrong with those before it. If none is whole nothing is undone: a disk may only be unmounted."""
    damaged: dict[Checkpoint, str] = {}
    for each in latest:
        if not (damage := damage_of(each.path, resuming=True)):
            return each, damaged
        damaged[each] = f"The checkpoint of step {each.step} cannot be resumed: {damage}."
    if damaged:
        advice = f"Restore {latest[0].path} from a backup and resume, or fork an earlier checkpoint."
        raise CoppiceError(" ".join([*damaged.values(), advice]))
    return None, damaged


def supersede_after(run: Run, step: int, *, reuse: bool) -> None:
    """The caller holds the run's row, so the rollouts, which are many, are left to `clear_superseded`."""
    later = run.steps.filter(step__gt=step)
    if fates := sum(map(Counter, later.values_list("fates", flat=True)), Counter[str]()):
        Tally.objects.filter(run=run).update(**{fate: F(fate) - count for fate, count in fates.items()})
    later.update(superseded=True)
    # With nothing trained yet, the baseline is measured again by a reward that has changed.
    is_outdated = not step and run.evaluations.filter(step=0, attempt__lt=run.unchanged_since(Effect.SCORING))
    run.evaluations.filter(step__gt=-1 if is_outdated else step).update(superseded=True)
    if is_outdated:
        blank = {"type": "superseded", "data": {"was": "eval", "step": 0}}
        run.events.filter(pk=run.events.filter(type="eval").earliest("seq").pk).update(**blank)
    for change in run.changes.filter(step__gt=step):  # The steps that are done again have it too.
        change.step = step
        change.save(update_fields=["step"])
        emit(run.pk, ("change", change.summary()))
    _sort_groups(run, step, reuse)
    Finding.objects.filter(run=run, step__gt=step).delete()
    Finding.objects.filter(run=run, last_step__gt=step).update(last_step=step)
    Event.objects.bulk_update(list(_blanked_events(run, step)), ["type", "data"], batch_size=500)
    run.change(step=step)
    forget_after(run)


def clear_superseded(lease: Lease[Run]) -> None:
    """In batches, between which the lease can be renewed. The next attempt does what this one leaves."""
    groups, rollouts = Group.objects.filter(run=lease.job_id), Rollout.objects.filter(run=lease.job_id)
    unconsumed = groups.filter(step=None, evaluation=None)
    for batch in _batches(rollouts.filter(group__in=unconsumed).exclude(advantage=None)):
        with lease.writing():
            Call.objects.filter(rollout__in=batch).exclude(advantage=None).update(advantage=None)
            batch.update(advantage=None)
    # These would stand beside those of the evaluation that takes their place.
    evaluated = groups.filter(evaluation__superseded=True)
    for doomed in (*_batches(rollouts.filter(group__in=evaluated)), *_batches(evaluated)):
        with lease.writing():
            doomed.only("pk").delete()


def _batches(rows: QuerySet[M]) -> Iterator[QuerySet[M]]:
    ids = list(rows.values_list("pk", flat=True))
    for start in range(0, len(ids), ROWS_PER_BATCH):
        yield rows.model._default_manager.filter(pk__in=ids[start : start + ROWS_PER_BATCH])


def _sort_groups(run: Run, step: int, reuse: bool) -> None:
    """Groups that weights up to `step` sampled wait for the learner again. The others' tasks are played again.

    Those that are kept were all admitted within that version's limit, so none of them can grow too stale.
    """
    unconsumed = run.groups.filter(Q(step__gt=step) | Q(step=None, evaluation=None))
    unconsumed = unconsumed.exclude(status__in=GIVEN_BACK)
    # A replaced group has given its slot away, and what a deterministic step samples depends on its company.
    unusable = Q(version__gt=step) | Q(newest_version__gt=step) | Q(status=Group.Status.REPLACED)
    unusable |= Q(attempt__lt=run.unchanged_since(Effect.SAMPLING))
    superseded = unconsumed.filter(unusable) if reuse else unconsumed
    superseded.update(status=Group.Status.SUPERSEDED, step=None)
    unconsumed.update(status=Group.Status.FINISHED, step=None)


def _blanked_events(run: Run, step: int) -> Iterator[Event]:
    """They keep their `seq`, so that a replay has no gap and yet shows each step once."""
    for event in run.events.filter(type__in=EVENTS_OF_A_STEP).order_by("-seq").iterator(200):
        if event.data["step"] > step:
            event.type, event.data = "superseded", {"was": event.type, "step": event.data["step"]}
            yield event
        elif event.type == "step":
            return


def _notice(run: Run, undone: int) -> str:
    start = (
        f"resumed from the checkpoint of step {run.step}" if run.step else "began anew, with no checkpoint"
    )
    notice = f"Attempt {run.attempt} {start}."
    if undone == 1:
        return f"{notice} Step {run.step + 1} is superseded."
    return f"{notice} Steps {run.step + 1} to {run.step + undone} are superseded." if undone else notice
