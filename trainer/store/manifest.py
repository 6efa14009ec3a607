"""The file that says what a checkpoint is, and holds the state of its run that is no tensor."""

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from pydantic import TypeAdapter

from rollouts.errors import CoppiceError

FILE = "coppice.json"
OPTIMIZER_FILE = "optimizer.pt"
FORMAT = 1


@dataclass(frozen=True)
class Consumed:
    """Which places in the run's order of tasks its steps have used up."""

    below: int = 0
    except_for: list[int] = field(default_factory=list)
    """Those that later ones overtook."""


@dataclass
class Streak:
    """The steps since the last that changed the weights."""

    steps: int = 0
    groups: int = 0
    rewards: set[float] = field(default_factory=set)
    causes: dict[str, int] = field(default_factory=dict)
    """Why rollouts were unscored, and how often."""
    only_flat: bool = True
    crashes: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Manifest:
    step: int
    model: str
    """The model that the run began with."""
    model_revision: str | None
    train_seconds: float
    reward_range: list[float] | None
    """The lowest and highest reward so far."""
    total_steps: int | None = None
    """With `step`, the place in the learning rate's schedule."""
    seed: int = 0
    """With `consumed`, all the random state: each call's seed is derived, and no generator outlives a call."""
    consumed: Consumed = field(default_factory=Consumed)
    streak: Streak = field(default_factory=Streak)
    base_weights: Literal["float32", "bfloat16", "nf4"] = "float32"
    """How frozen weights were held. An adapter gives the trained model only on those same values."""
    base_checksums: dict[str, str] = field(default_factory=dict)
    """Of the files of `model`, if that is a folder."""
    teacher_checksums: dict[str, str] = field(default_factory=dict)
    continues_adapter: bool = False
    """Whether it is the adapter in `model`, trained further. It then rests on that one's base, and not on `model`."""


class NewerFormat(CoppiceError):
    pass


_SCHEMA = TypeAdapter(Manifest)


def write_manifest(folder: Path, manifest: Manifest) -> None:
    fields = _SCHEMA.dump_python(manifest, mode="json")
    (folder / FILE).write_text(json.dumps({"format": FORMAT, **fields}, indent=2))


def read_manifest(folder: Path) -> Manifest:
    try:
        fields = json.loads((folder / FILE).read_text())
        if (found := fields["format"]) > FORMAT:
            raise NewerFormat(
                f"The checkpoint in {folder} has format {found}, and this Coppice reads up to {FORMAT}. "
                "Upgrade Coppice on this worker."
            )
        return _SCHEMA.validate_python(fields)
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise CoppiceError(f"The checkpoint in {folder} cannot be read: {error}") from None
