"""Stored environments as the trainer takes them."""

from collections.abc import Mapping, Sequence

from rollouts.collection.mixture import Source
from rollouts.environment import EnvironmentSpec
from rollouts.prompts.tasks import Tasks
from webapp.environments.models import Dataset
from webapp.runs.models import Run


def tasks_of(dataset: Dataset | None, spec: EnvironmentSpec) -> Tasks | None:
    if dataset is None:
        return None
    return Tasks(dataset.name, list(dataset.tasks.order_by("index").values_list("data", flat=True)), spec)


def sources_of(run: Run, secrets: Sequence[Mapping[str, str]]) -> list[Source]:
    sources = []
    for pinned, own_secrets in zip(run.environments.all(), secrets, strict=True):
        spec = EnvironmentSpec.model_validate(pinned.revision.spec)
        held_out = tasks_of(pinned.held_out, spec)
        # An evaluation has no use for the training rows.
        tasks = held_out if run.kind == Run.Kind.EVALUATION else tasks_of(pinned.dataset, spec)
        sources.append(Source(pinned.name, spec, tasks, held_out, pinned.weight, own_secrets))
    return sources
