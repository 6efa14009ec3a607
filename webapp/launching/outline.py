"""A launch that has not happened yet: what a clone, a run file and the form all come down to."""

from collections.abc import Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any

from rollouts.errors import InvalidInput
from rollouts.schema import Settings, parse
from trainer.config import EvaluationConfig, RunConfig
from webapp.errors import MAX_NAME_LENGTH
from webapp.launching.models import Preflight, Sweep
from webapp.run_files.grids import Grid, parse_each
from webapp.runs.chat_settings import inherited_chat_settings
from webapp.runs.mixing import MixEntry
from webapp.runs.models import Checkpoint, Run

STAND_IN_MODEL = "the checkpoint's"


@dataclass(frozen=True)
class Launch:
    config: dict[str, Any]
    """Only what differs from the defaults."""
    name: str = ""
    kind: str = Run.Kind.TRAINING.value
    mix: list[tuple[int, float]] = field(default_factory=list)
    """Environments' ids, each with its weight."""
    checkpoint: int | None = None
    priority: int = 0
    grid: Grid | None = None
    """It makes it a sweep."""

    def body(self) -> dict[str, Any]:
        """For `POST runs/` or `POST sweeps/`, and for a run file. What is at its default is left out."""
        is_single = len(self.mix) == 1
        body = {
            "name": self.name,
            "kind": self.kind if self.kind != Run.Kind.TRAINING else None,
            "environment": self.mix[0][0] if is_single else None,
            "environments": None if is_single else [{"environment": pk, "weight": w} for pk, w in self.mix],
            "checkpoint": self.checkpoint,
            "priority": self.priority,
            "config": self.config,
            "grid": self.grid,
        }
        return {key: value for key, value in body.items() if value}


def outlined(
    *,
    config: Any,
    mix: Sequence[MixEntry],
    name: str = "",
    kind: str = Run.Kind.TRAINING.value,
    checkpoint: int | None = None,
    priority: int = 0,
    grid: Any = None,
) -> Launch:
    """Raises `InvalidInput` unless the settings are valid."""
    if checkpoint and isinstance(config, dict):
        config = {**config, "model": STAND_IN_MODEL}
    schema = RunConfig if kind == Run.Kind.TRAINING else EvaluationConfig
    changed = (
        without_defaults(parse(schema, config, under="config"))
        if grid is None
        else _shared(schema, config, grid)
    )
    if checkpoint:
        del changed["model"]
    origin = Checkpoint.objects.filter(pk=checkpoint).first() if checkpoint else None
    # Left out, a default that was chosen would give way to the checkpoint's setting.
    inherited = inherited_chat_settings(config, mix[0].environment.project_id, origin) if mix else {}
    changed |= {name: config[name] for name in inherited if name in config}
    weights = [(entry.environment.pk, entry.weight) for entry in mix]
    return Launch(changed, name, str(kind), weights, checkpoint, priority, grid)


def _shared(schema: type[Settings], config: Any, grid: Any) -> dict[str, Any]:
    """All that was given stays, since one run's default need not be another's. Only its types are put right."""
    runs = parse_each(schema, config, grid)

    def converted(given: Any, parsed: Any) -> Any:
        if not (isinstance(given, dict) and isinstance(parsed, dict)):
            return parsed
        return {key: converted(value, parsed[key]) for key, value in given.items() if key in parsed}

    shared: dict[str, Any] = converted(config, runs[0][1].model_dump(mode="json"))
    with suppress(InvalidInput):
        if parse_each(schema, shared, grid) == runs:
            return shared
    return dict(config)  # The first run overrules a setting that others take.


def launch_of(record: Run | Preflight, *, name: str | None = None, **settings: Any) -> Launch:
    """`settings` are a sweep's `config` and `grid`, in place of the record's own."""
    tried: list[Any] = list(record.environments.all())
    own: dict[str, Any] = {"config": record.config, **settings}
    if isinstance(record, Run):
        own |= {"kind": record.kind, "checkpoint": record.checkpoint_id}
    return outlined(
        mix=[MixEntry(each.revision.environment, each.weight) for each in tried],
        name=name or record.name,
        priority=record.priority,
        **own,
    )


def clone_of(run: Run, sweep: Sweep | None = None) -> Launch:
    """Of the run, or of the whole of its sweep."""
    ending, settings = " (copy)", {"config": sweep.config, "grid": sweep.grid} if sweep else {}
    name = (sweep or run).name.removesuffix(ending)[: MAX_NAME_LENGTH - len(ending)] + ending
    return launch_of(run, name=name, **settings)


def without_defaults(config: Settings) -> dict[str, Any]:
    """The fewest settings that give the same. Each is tried, since some defaults depend on other settings."""
    whole = config.model_dump(mode="json")

    def is_the_same() -> bool:
        try:
            return parse(type(config), deepcopy(whole)) == config
        except InvalidInput:
            return False

    def prune(section: dict[str, Any]) -> None:
        for key in list(section):
            value = section.pop(key)
            if not is_the_same():
                section[key] = value  # Each that stays moves to the end, so their order is kept.
                if isinstance(value, dict):
                    prune(value)

    prune(whole)
    return whole
