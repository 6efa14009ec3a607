"""Stored environments as the trainer takes them."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

from rollouts.collection.mixture import Source
from rollouts.environment import EnvironmentSpec
from rollouts.prompts.demonstrations import for_demonstrations
from rollouts.prompts.tasks import Tasks
from webapp.claims.desk import open_desk
from webapp.environments.models import Dataset
from webapp.jobs.lease import Lease
from webapp.runs.models import Run


def tasks_of(dataset: Dataset | None, spec: EnvironmentSpec) -> Tasks | None:
    if dataset is None:
        return None
    return Tasks(dataset.name, list(dataset.tasks.order_by("index").values_list("data", flat=True)), spec)


def training_tasks(dataset: Dataset | None, spec: EnvironmentSpec, config: Mapping[str, Any]) -> Tasks | None:
    is_named = dataset and config["loss"].get("dataset")
    return tasks_of(dataset, for_demonstrations(spec, dataset.columns) if dataset and is_named else spec)


def sources_of(run: Run, secrets: Sequence[Mapping[str, str]]) -> list[Source]:
    sources = []
    for pinned, own_secrets in zip(run.environments.all(), secrets, strict=True):
        spec = EnvironmentSpec.model_validate(pinned.revision.spec)
        held_out = tasks_of(pinned.held_out, spec)
        # An evaluation has no use for the training rows.
        tasks = (
            held_out if run.kind == Run.Kind.EVALUATION else training_tasks(pinned.dataset, spec, run.config)
        )
        desk = functools.partial(open_desk, Lease(Run, run.pk, run.attempt), pinned.name)
        sources.append(Source(pinned.name, spec, tasks, held_out, pinned.weight, own_secrets, desk))
    return sources
