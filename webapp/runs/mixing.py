"""Which environments a run is launched with."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from pydantic import Field, StrictInt

from rollouts.errors import InvalidInput
from rollouts.schema import Settings, parse
from webapp.environments.models import Environment
from webapp.errors import Conflict
from webapp.projects.scope import require_role, visible
from webapp.run_files.run_file import MAX_ENVIRONMENTS, Weighted
from webapp.runs.models import Run, RunEnvironment


class MixEntry(NamedTuple):
    environment: Environment
    weight: float = 1.0
    field: str = "environment"
    """Where its problems are reported."""


class MixedEnvironment(Weighted):
    environment: StrictInt = Field(ge=0, lt=2**63)
    """Its id. The run pins its newest revision."""


class Mix(Settings):
    environments: list[MixedEnvironment] = Field(min_length=1, max_length=MAX_ENVIRONMENTS)


def mix_of(environments: Any) -> list[MixEntry]:
    """From `[{"environment": id, "weight": number}, ...]`, as a user gave it."""
    listed = parse(Mix, {"environments": environments}).environments
    found = visible(Environment.objects.select_related("current")).in_bulk(
        [each.environment for each in listed]
    )
    mix: list[MixEntry] = []
    for position, each in enumerate(listed):
        field, environment = f"environments.{position}.environment", found.get(each.environment)
        if environment is None:
            raise InvalidInput({field: f"There is no environment {each.environment}."})
        require_role(environment)
        if any(entry.environment == environment for entry in mix):
            raise InvalidInput({field: "It is listed twice. Give it a larger weight instead."})
        if mix and environment.project_id != mix[0].environment.project_id:
            raise InvalidInput({field: "It belongs to another project than the first."})
        mix.append(MixEntry(environment, each.weight, field))
    return mix


def pin(run: Run, mix: Sequence[MixEntry]) -> None:
    for entry in sorted(mix, key=lambda each: each.environment.pk):
        try:
            entry.environment.hold()
        except Conflict as error:
            raise InvalidInput({entry.field: str(error)}) from error
    taken: set[str] = set()
    for position, (environment, weight, _) in enumerate(mix):
        # Metrics go by name, and two environments may have the same.
        candidates = [environment.name, *(f"{environment.name} ({n})" for n in range(2, len(mix) + 1))]
        taken.add(name := next(each for each in candidates if each not in taken))
        revision = environment.revision
        RunEnvironment.objects.create(
            run=run,
            position=position,
            revision=revision,
            name=name,
            weight=weight,
            dataset_id=revision.dataset_id,
            eval_dataset_id=revision.eval_dataset_id,
        )
