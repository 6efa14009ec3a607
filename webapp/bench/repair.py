"""Rescoring and forking, for pages and the API alike."""

from collections.abc import Sequence
from typing import Any

from django.db import transaction
from django.db.models import Max

from rollouts.environment import EnvironmentSpec
from rollouts.errors import InvalidInput
from webapp.accounts.models import User
from webapp.bench.models import Rescore
from webapp.bench.trials import check_fit
from webapp.environments.code import check_replay
from webapp.environments.models import Environment, Revision
from webapp.errors import MAX_NAME_LENGTH
from webapp.jobs.dispatch import WAITING
from webapp.projects import audit
from webapp.runs.mixing import MixEntry
from webapp.runs.models import Checkpoint, Run, RunEnvironment
from webapp.runs.resuming import resume_with
from webapp.runs.services import launch_training
from webapp.workers.release import stop_job
from webapp.workers.scheduler import schedule_soon


@transaction.atomic
def start_rescore(
    run: Run,
    *,
    user: User,
    environment: Environment | None = None,
    revision: int | None = None,
    first_step: int = 0,
    last_step: int | None = None,
) -> Rescore:
    """Unless told otherwise: every step so far, of the run's first environment, with its newest revision."""
    uses = run.environments.all()
    if (played := (uses.filter(revision__environment=environment) if environment else uses).first()) is None:
        raise InvalidInput({"environment": f"Run '{run.name}' does not play it."})
    chosen = _revision(played, revision, "revision")
    spec = EnvironmentSpec.model_validate(chosen.spec)
    if not spec.rewards:
        raise InvalidInput({"revision": f"Revision {chosen.number} has no reward."})
    check_replay(chosen.spec, chosen, played.revision, "revision", user)
    check_fit(spec, played, "revision")
    if last_step is not None and last_step < first_step:
        raise InvalidInput({"last_step": f"It is before the first step, {first_step}."})
    reached = max(run.step, run.evaluations.aggregate(last=Max("step"))["last"] or 0)
    if first_step > reached:
        raise InvalidInput({"first_step": f"The run has reached only step {reached}."})
    rescore = Rescore(run=run, played=played, revision=chosen, created_by=user, phase=WAITING)
    rescore.first_step, rescore.last_step = (
        first_step,
        reached if last_step is None else min(last_step, reached),
    )
    rescore.groups_total = rescore.stored_groups().count()
    if not rescore.groups_total:
        problem = f"Steps {first_step} to {rescore.last_step} have no rollouts of '{played.name}'."
        if (deleted := rescore.deleted_until()) is not None:
            problem += f" keep_rollouts has deleted those up to step {deleted}."
        raise InvalidInput({"first_step": problem})
    rescore.save()
    schedule_soon()
    return audit.note("create", rescore)


def stop_rescore(rescore: Rescore) -> Rescore:
    """What it has scored so far is kept."""
    return stop_job(rescore, if_ended="A rescore whose status is '{status}' cannot be stopped.")


def resume_repaired(run: Run, environment: Environment, *, user: User) -> Run:
    """With the newest revision of that environment. Its others stay as they are."""
    played = [each.revision for each in run.environments.select_related("revision")]
    numbers = [None if each.environment_id == environment.pk else each.number for each in played]
    return resume_with(run, user=user, revisions=numbers)


@transaction.atomic
def fork_checkpoint(
    checkpoint: Checkpoint,
    *,
    user: User,
    name: str = "",
    config: Any = None,
    revisions: Sequence[int | None] | None = None,
) -> Run:
    """A new run from step 0 with the checkpoint's weights. `config` is whole, and the parent's unless given.

    `revisions` has a number for each of the parent's environments, or None for the newest.
    """
    parent, uses = checkpoint.run, list(checkpoint.run.environments.all())
    config = parent.config if config is None else config
    if revisions is not None and len(revisions) != len(uses):
        raise InvalidInput({"revisions": f"Give one for each of the run's environments: it has {len(uses)}."})
    mix = []
    for played, number in zip(uses, revisions or [None] * len(uses), strict=True):
        field = f"revisions.{played.position}"
        environment = Environment.objects.get(pk=played.revision.environment_id)
        environment.current = _revision(played, number, field)  # What the run pins. It is not saved.
        mix.append(MixEntry(environment, played.weight, field))
    return launch_training(
        name=name.strip() or fork_name(checkpoint),
        mix=mix,
        config={**config, "model": str(checkpoint.path)},
        user=user,
    )


def fork_name(checkpoint: Checkpoint) -> str:
    ending = f", forked at step {checkpoint.step}"
    return checkpoint.run.name[: MAX_NAME_LENGTH - len(ending)] + ending


def _revision(played: RunEnvironment, number: int | None, field: str) -> Revision:
    revisions = Revision.objects.filter(environment=played.revision.environment_id)
    newest = revisions.latest("number")
    if number is not None and not 1 <= number <= newest.number:
        raise InvalidInput({field: f"Environment '{played.name}' has revisions 1 to {newest.number}."})
    return newest if number is None else revisions.get(number=number)
