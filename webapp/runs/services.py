"""What users do to runs, for pages, the API and the command line alike."""

from collections.abc import Mapping, Sequence
from typing import Any

from django.db import transaction
from django.utils import timezone

from rollouts.errors import InvalidInput
from rollouts.schema import parse
from trainer.config import EvaluationConfig, RunConfig
from webapp.accounts.models import User
from webapp.environments.models import Dataset, Revision
from webapp.errors import Conflict, checked_name
from webapp.jobs.dispatch import WAITING
from webapp.jobs.models import Status
from webapp.jobs.needs import needs_of
from webapp.projects import audit
from webapp.runs.chat_settings import with_chat_settings
from webapp.runs.code import check_not_deleted, check_run_settings, checkpoint_at
from webapp.runs.demonstrations import training_datasets
from webapp.runs.mixing import MixEntry, pin
from webapp.runs.models import Checkpoint, Run, emit
from webapp.workers.scheduler import known_pool, schedule_soon

MAX_PRIORITY = 1000
PACED_BY_A_SERVER = ("external", "nemo_gym", "openenv", "openreward")
UNPLACED = {"worker": "", "queue_position": None}


def launch_training(*, name: str, mix: Sequence[MixEntry], config: Any, user: User, priority: int = 0) -> Run:
    parsed = parse(RunConfig, with_chat_settings(config, mix[0].environment.project_id), under="config")
    check_trainable(parsed, {entry.field: entry.environment.revision for entry in mix})
    total_steps = total_steps_of(parsed, datasets := training_datasets(mix, parsed))
    with transaction.atomic():
        run = _queue(name, mix, user, parsed, priority, total_steps=total_steps)
        if not parsed.loss.samples_rollouts:
            if datasets[0]:
                datasets[0].hold()
            run.environments.filter(position=0).update(dataset=datasets[0])
        if origin := checkpoint_at(parsed.model, run.project_id):
            origin.forks.create(run=run)  # It is a fork, however it was launched.
    return run


def check_trainable(config: RunConfig, revisions: Mapping[str, Revision]) -> None:
    """Each revision is given under the field where its problems are reported."""
    for field, revision in revisions.items():
        if config.loss.needs_rewards and not any(reward["weight"] for reward in revision.spec["rewards"]):
            problem = (
                "It has no reward with a weight other than 0. Only distill and sft can train without one."
            )
            raise InvalidInput({field: problem})
        if config.deterministic and (kind := revision.spec["provider"]["kind"]) in PACED_BY_A_SERVER:
            problem = (
                f"The {kind} provider cannot be deterministic: its server decides when an episode is played."
            )
            raise InvalidInput({"config.deterministic": problem})


def total_steps_of(config: RunConfig, datasets: Sequence[Dataset | None]) -> int | None:
    sizes = [dataset.row_count for dataset in datasets if dataset]
    # Epochs over a provider's own tasks are counted once the worker has asked for them.
    total_steps = config.total_steps(sum(sizes)) if len(sizes) == len(datasets) else config.steps
    if total_steps and total_steps >= 2**31:
        raise InvalidInput({"config.epochs": f"That would take {total_steps} steps."})
    if total_steps and config.optimizer.warmup_steps > total_steps:
        problem = f"The warm-up is longer than the run's {total_steps} steps."
        raise InvalidInput({"config.optimizer.warmup_steps": problem})
    return total_steps


def launch_evaluation(
    *,
    name: str,
    mix: Sequence[MixEntry],
    config: Any,
    user: User,
    checkpoint: Checkpoint | None = None,
    priority: int = 0,
) -> Run:
    """Scores `config.model`, or a checkpoint, whose run then supplies the model's name, template and token limit."""
    for entry in mix:
        if not entry.environment.revision.spec["rewards"]:
            raise InvalidInput({entry.field: "It has no reward to evaluate with."})
    if checkpoint and isinstance(config, dict):
        trained = checkpoint.run.config
        if checkpoint.run.project_id != mix[0].environment.project_id:
            raise InvalidInput({"checkpoint": "It belongs to another project than the environment."})
        if config.get("model", trained["model"]) != trained["model"]:
            raise InvalidInput({"config.model": "Name a model or a checkpoint, not both."})
        config = {**config, "model": trained["model"]}
        if isinstance(held_out := config.get("eval", {}), dict) and not held_out.get("max_tokens"):
            max_tokens = trained["eval"]["max_tokens"] or trained["sampling"]["max_tokens"]
            config["eval"] = {**held_out, "max_tokens": max_tokens}
    config = with_chat_settings(config, mix[0].environment.project_id, checkpoint)
    parsed = parse(EvaluationConfig, config, under="config")
    return _queue(name, mix, user, parsed, priority, kind=Run.Kind.EVALUATION, checkpoint=checkpoint)


@transaction.atomic
def _queue(
    name: str,
    mix: Sequence[MixEntry],
    user: User,
    config: RunConfig | EvaluationConfig,
    priority: int,
    **fields: Any,
) -> Run:
    check_run_settings(config, mix[0].environment.project_id, user, checkpoint=fields.get("checkpoint"))
    check_placeable(config)
    run = Run.objects.create(
        config=config.model_dump(mode="json"),
        priority=checked_priority(priority),
        project=mix[0].environment.project,
        name=checked_name(name),
        created_by=user,
        phase=WAITING,
        **fields,
    )
    audit.note("launch", run)
    _hold_checkpoints_of(run)
    check_not_deleted(config)  # One that was deleted since the first look was not found, and so is not held.
    pin(run, mix)
    run.announce()
    schedule_soon()
    return run


def _hold_checkpoints_of(run: Run) -> None:
    used = [run.checkpoint, *(checkpoint_at(name, run.project_id) for name in run.model_names)]
    try:
        for checkpoint in sorted(filter(None, used), key=lambda each: each.run_id):
            checkpoint.hold()
    except Conflict as error:
        raise InvalidInput({"checkpoint" if run.checkpoint else "config": str(error)}) from error


def check_placeable(config: RunConfig | EvaluationConfig) -> None:
    if obstacle := known_pool().obstacle(needs_of(config)):
        raise InvalidInput({"config": f"No worker could ever take this run: {obstacle}."})


def checked_priority(priority: int) -> int:
    if abs(priority) > MAX_PRIORITY:
        raise InvalidInput({"priority": f"It must be from -{MAX_PRIORITY} to {MAX_PRIORITY}."})
    return priority


@transaction.atomic
def set_priority(run: Run, priority: int) -> Run:
    """It orders the queue, and who gets further collectors. Nothing that is running is ever displaced."""
    run = _locked(run, "given a priority", Status.QUEUED, Status.RUNNING, Status.PAUSED)
    audit.note("priority", run, f"From {run.priority} to {checked_priority(priority)}.")
    return _changed(run, priority=priority)


@transaction.atomic
def stop_run(run: Run) -> Run:
    """A running run saves a checkpoint first, so its status follows a moment later."""
    run = _locked(run, "stopped", Status.QUEUED, Status.RUNNING, Status.PAUSED)
    audit.note("stop", run)
    if run.status == Status.RUNNING:
        return _asked(run, Status.STOPPED)
    _changed(run, status=Status.STOPPED, phase="", ended_at=timezone.now(), **UNPLACED).tidy_up()
    return run


@transaction.atomic
def pause_run(run: Run) -> Run:
    run = _locked(run, "paused", Status.QUEUED, Status.RUNNING)
    if run.requested in (Status.STOPPED, Status.FAILED):
        raise Conflict("This run is stopping, so it cannot be paused.")
    audit.note("pause", run)
    if run.status == Status.RUNNING:
        return _asked(run, Status.PAUSED)
    return _changed(run, status=Status.PAUSED, phase="", **UNPLACED)


@transaction.atomic
def resume_run(run: Run) -> Run:
    """It goes on from its latest checkpoint, or from the start if it has none."""
    may_extend = run.kind == Run.Kind.TRAINING and run.status in (Status.SUCCEEDED, Status.STOPPED)
    done = "resumed, unless it is given more steps, epochs or max_minutes" if may_extend else "resumed"
    return queue_again(_locked(run, done, Status.PAUSED, Status.FAILED))


def queue_again(run: Run, detail: str = "", **fields: Any) -> Run:
    """The caller holds its row."""
    if run.why_not_resumable:
        raise Conflict(f"This run can no longer be resumed. {run.why_not_resumable}")
    audit.note("resume", run, detail)
    fields |= {"status": Status.QUEUED, "phase": WAITING, "error": "", "ended_at": None, "restarts": 0}
    return _changed(run, **fields, **UNPLACED)


def _asked(run: Run, status: Status) -> Run:
    """It takes the place of a restart that is under way, whose cause is then no failure."""
    return _changed(run, requested=status, error="" if run.requested == Status.QUEUED else run.error)


def locked(run: Run) -> Run:
    if not (found := Run.objects.select_for_update().filter(pk=run.pk).first()):
        raise Conflict("This run has just been deleted.")
    return found


def _locked(run: Run, done: str, *allowed: Status) -> Run:
    run = locked(run)
    if run.status not in allowed:
        raise Conflict(f"A run whose status is '{run.status}' cannot be {done}.")
    return run


def _changed(run: Run, **fields: Any) -> Run:
    run.change(**fields)
    schedule_soon()
    return run


@transaction.atomic
def pin_checkpoint(checkpoint: Checkpoint, *, pinned: bool) -> Checkpoint:
    """One that is no longer pinned may be removed when its run next saves."""
    checkpoint.hold()
    Checkpoint.objects.filter(pk=checkpoint.pk).update(pinned=pinned)
    checkpoint.pinned = pinned
    emit(checkpoint.run_id, ("pin", {"checkpoint": checkpoint.pk, "pinned": pinned}))
    return audit.note("pin" if pinned else "unpin", checkpoint)
