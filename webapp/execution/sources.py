"""Stored environments as the trainer takes them."""

import functools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from django.conf import settings
from django.utils import timezone

from rollouts.collection.mixture import Source
from rollouts.environment import EnvironmentSpec
from rollouts.environment_files import with_files
from rollouts.prompts.demonstrations import for_demonstrations
from rollouts.prompts.tasks import Tasks
from rollouts.rewards.config import RewardModel
from rollouts.sandbox.building import BUILD_SECONDS, built_python
from rollouts.sandbox.requirements import Requirements
from webapp.claims.desk import open_desk
from webapp.environments.archives import fetch_archive
from webapp.environments.models import Dataset
from webapp.images.store import ProjectImages
from webapp.jobs.lease import Lease
from webapp.runs.models import Run, RunEnvironment
from webapp.trajectories.models import Rollout

KEPT_BACK_SECONDS = 40
"""Of a job's deadline, so that a build which takes too long says so itself."""


def tasks_of(dataset: Dataset | None, spec: EnvironmentSpec) -> Tasks | None:
    if dataset is None:
        return None
    rows = list(dataset.tasks.order_by("index").values_list("data", flat=True))
    return Tasks(dataset.name, rows, spec, ProjectImages(dataset.project_id))


def training_tasks(dataset: Dataset | None, spec: EnvironmentSpec, config: Mapping[str, Any]) -> Tasks | None:
    is_named = dataset and config["loss"].get("dataset")
    return tasks_of(dataset, for_demonstrations(spec, dataset.columns) if dataset and is_named else spec)


def runnable_spec(
    stored: Mapping[str, Any], project_id: int, secrets: Mapping[str, str], lease: Lease[Any]
) -> EnvironmentSpec:
    """With its files fetched and its interpreter built, of which the job's phase tells meanwhile."""

    def build(requirements: Requirements) -> Path:
        cache = Path(settings.COPPICE_HOME, "interpreters", str(project_id))
        seconds = min(BUILD_SECONDS, round(seconds_left(lease) - KEPT_BACK_SECONDS))
        return built_python(requirements, cache, secrets, lambda text: lease.update(phase=text), seconds)

    return with_files(
        EnvironmentSpec.model_validate(stored), functools.partial(fetch_archive, project_id), build
    )


def seconds_left(lease: Lease[Any]) -> float:
    """Until the supervisor ends this attempt. A day, if the job has no deadline."""
    if not (limit := lease.model.deadline_seconds):
        return 86_400
    began = lease.model._default_manager.values_list("attempt_started_at", flat=True).get(pk=lease.job_id)
    return limit - (timezone.now() - began).total_seconds()


def sources_of(
    run: Run, secrets: Sequence[Mapping[str, str]], lease: Lease[Any] | None = None
) -> list[Source]:
    """`lease` is that of the job which asks, if that is not the run's own attempt."""
    sources, lease = [], lease or Lease(Run, run.pk, run.attempt)
    for pinned, own_secrets in zip(run.environments.all(), secrets, strict=True):
        spec = _with_reward_commits(
            runnable_spec(pinned.revision.spec, run.project_id, own_secrets, lease), pinned
        )
        held_out = tasks_of(pinned.held_out, spec)
        # An evaluation has no use for the training rows.
        tasks = (
            held_out if run.kind == Run.Kind.EVALUATION else training_tasks(pinned.dataset, spec, run.config)
        )
        desk = functools.partial(open_desk, Lease(Run, run.pk, run.attempt), pinned.name)
        asks = not pinned.revision.dataset_id and bool(run.config.get("loss", {}).get("dataset"))
        sources.append(Source(pinned.name, spec, tasks, held_out, pinned.weight, own_secrets, desk, asks))
    return sources


def _with_reward_commits(spec: EnvironmentSpec, pinned: RunEnvironment) -> EnvironmentSpec:
    """A reward model without a `revision` keeps to the commit that the run's latest scores note."""
    if not any(isinstance(each, RewardModel) and not each.revision for each in spec.rewards):
        return spec
    scored = Rollout.objects.filter(run=pinned.run_id, group__environment=pinned).exclude(reward=None)
    if not (latest := scored.order_by("id").values_list("scores", "group__attempt").last()):
        return spec
    scores, attempt = latest
    commits = {
        each.model: scores[each.label]["notes"].get("revision")
        for each in EnvironmentSpec.model_validate(pinned.revision_in(attempt).spec).rewards
        if isinstance(each, RewardModel) and not each.revision and each.label in scores
    }
    rewards = [
        each.model_copy(update={"revision": each.revision or commits.get(each.model)})
        if isinstance(each, RewardModel)
        else each
        for each in spec.rewards
    ]
    return spec.model_copy(update={"rewards": rewards})
