"""Resumes a run with other settings, or with another revision of an environment."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from django.db import transaction

from rollouts.environment import EnvironmentSpec
from rollouts.errors import CoppiceError, InvalidInput
from trainer.config import RunConfig
from trainer.config.changes import CHANGEABLE, LIMITS, Effect, changed_config, differences, limit_reached
from trainer.store.manifest import OPTIMIZER_FILE, read_manifest
from webapp.accounts.models import User
from webapp.environments.models import Revision
from webapp.errors import Conflict
from webapp.jobs.models import ACTIVE, Status
from webapp.runs import services
from webapp.runs.code import check_changed_settings
from webapp.runs.models import Change, Checkpoint, Run, RunEnvironment, emit

FINAL = (Status.SUCCEEDED, Status.STOPPED)
FORK = "Fork a checkpoint instead."


@transaction.atomic
def resume_with(
    run: Run, *, user: User, config: Any = None, revisions: Sequence[int | None] | None = None
) -> Run:
    """`config` is merged into its settings. `revisions` has a number for each environment, or None for the newest."""
    run = services.locked(run)
    if run.status in ACTIVE or (config in (None, {}) and revisions is None):
        return services.resume_run(run)
    before = run.parsed_config()
    if not isinstance(before, RunConfig):
        problem = "An evaluation cannot be changed. Clone it, which also takes the newest revisions."
        raise InvalidInput({"config" if config else "revisions": problem})
    config = {} if config is None else config
    after, pinned = changed_config(before, config), list(run.environments.select_related("revision"))
    if run.status in FINAL and not config.keys() & LIMITS:
        return services.resume_run(run)  # It refuses, and says what is missing.
    settings, chosen = differences(before, after), _chosen(pinned, revisions)
    check_changed_settings(after, settings, run.project_id, user)
    services.check_trainable(after, {f"revisions.{at}": each for at, each in enumerate(chosen)})
    services.check_placeable(after)
    checkpoint = run.checkpoints.order_by("step").last()
    total_steps = services.total_steps_of(after, [each.dataset for each in pinned])
    _check_epochs(run, after, settings)
    _check_room(run, checkpoint, after, total_steps)
    if run.status in FINAL:
        _check_saved(run, checkpoint)
    change = _record(run, checkpoint, settings, dict(zip(pinned, chosen, strict=True)), user)
    # What it said of its ending no longer holds, and the next attempt repeats the rest.
    notices = [] if run.status == Status.SUCCEEDED else run.notices
    fields = {"config": after.model_dump(mode="json"), "total_steps": total_steps, "notices": notices}
    detail = f"After step {change.step}: {'; '.join(change.lines)}." if change.lines else ""
    return services.queue_again(run, detail, **fields)


def newer_revisions(run: Run) -> list[Revision]:
    """For each environment the newest if the run could take it, or else its own. Empty if none is newer."""
    pinned = list(run.environments.select_related("revision__environment__current"))
    offered = [
        each.revision if _obstacle(each, newest := each.revision.environment.revision) else newest
        for each in pinned
    ]
    return offered if offered != [each.revision for each in pinned] else []


def _chosen(pinned: list[RunEnvironment], numbers: Sequence[int | None] | None) -> list[Revision]:
    if numbers is None:
        return [each.revision for each in pinned]
    if len(numbers) != len(pinned):
        raise InvalidInput(
            {"revisions": f"Give one for each of the run's environments: it has {len(pinned)}."}
        )
    chosen = []
    for played, number in zip(pinned, numbers, strict=True):
        field, revision = f"revisions.{played.position}", played.revision.environment.revision
        if number is not None and not 1 <= number <= revision.number:
            raise InvalidInput({field: f"Environment '{played.name}' has revisions 1 to {revision.number}."})
        revision = revision if number is None else revision.environment.revisions.get(number=number)
        if obstacle := _obstacle(played, revision):
            raise InvalidInput({field: f"Revision {revision.number} of '{played.name}' {obstacle}. {FORK}"})
        chosen.append(revision)
    return chosen


def _obstacle(played: RunEnvironment, new: Revision) -> str | None:
    old = played.revision
    if new == old:
        return None
    if new.dataset_id != old.dataset_id:
        return "has another dataset, so the run would lose its place in the data"
    if new.eval_dataset_id != old.eval_dataset_id:
        return "has another held-out dataset, and the run's evaluations name their tasks by row"
    # Parsed, since a later revision spells out the defaults of settings that are newer than the earlier one.
    before, after = (EnvironmentSpec.model_validate(each.spec).provider for each in (old, new))
    if before.kind != after.kind:
        return "has another kind of provider"
    if not old.dataset_id and played.dataset_id and before != after:
        return "changes the provider, which may then have other tasks than those that the run has stored"
    return None


def _check_epochs(run: Run, config: RunConfig, settings: dict[str, Any]) -> None:
    changed = (settings, *run.changes.filter(step__gt=0).values_list("settings", flat=True))
    if config.epochs and run.step and any("groups_per_step" in each for each in changed):
        field = "groups_per_step" if "groups_per_step" in settings else "epochs"
        problem = "Epochs are counted in steps of one size. With another groups_per_step, give steps."
        raise InvalidInput({f"config.{field}": problem})


def _check_room(run: Run, checkpoint: Checkpoint | None, config: RunConfig, total_steps: int | None) -> None:
    """A paused or failed run may be left with no step, and then only evaluates and ends."""
    step, seconds = checkpoint.step if checkpoint else 0, 0.0
    with suppress(CoppiceError):  # The worker says what is wrong with it.
        seconds = read_manifest(checkpoint.path).train_seconds if checkpoint else 0.0
    limit = limit_reached(config, total_steps, step, seconds)
    if limit and (run.status in FINAL or step > (total_steps or step)):
        done = f"{seconds / 60:.3g} minutes" if limit == "max_minutes" else f"{step} step{'s' * (step != 1)}"
        problem = f"The run has already trained for {done}, so this leaves it none. Raise it."
        raise InvalidInput({f"config.{limit}": problem})


def _check_saved(run: Run, checkpoint: Checkpoint | None) -> None:
    """Recovery would go back to an earlier checkpoint, or to the start, and so undo the run's result."""
    is_lost = checkpoint.step != run.step and run.status == Status.SUCCEEDED if checkpoint else run.step > 0
    if is_lost:
        raise Conflict(f"This run has no checkpoint of step {run.step} to go on from.")
    if checkpoint and not (checkpoint.path / OPTIMIZER_FILE).exists():
        raise Conflict(
            f"The optimizer's state of step {checkpoint.step} is gone: there is no {OPTIMIZER_FILE} in "
            f"{checkpoint.path}. Restore it, or fork the checkpoint, which starts a fresh optimizer."
        )


def _record(
    run: Run,
    checkpoint: Checkpoint | None,
    settings: dict[str, Any],
    chosen: dict[RunEnvironment, Revision],
    user: User,
) -> Change:
    """It is saved only if it changes something."""
    step = checkpoint.step if checkpoint else 0
    change = Change(run=run, attempt=run.attempt + 1, step=step, settings=settings, created_by=user)
    for played, new in chosen.items():
        if new != (old := played.revision):
            about = {"environment": new.environment_id, "name": played.name}
            change.revisions.append({**about, "old": old.number, "new": new.number})
            played.revision = new
            played.save(update_fields=["revision"])
    if change.lines:
        change.effect = Effect.SCORING if change.revisions else max(map(CHANGEABLE.__getitem__, settings))
        change.save()
        emit(run.pk, ("change", change.summary()))
    return change
