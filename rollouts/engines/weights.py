"""A version of the policy on its way from the learner to an engine that has its own copy."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from rollouts.engines.base import Engine

CANARY_IDS = [(37 * position * position + 11 * position) % 241 + 3 for position in range(65)]
"""A fixed row of tokens. It means nothing, so the model is unsure of it, and any update moves its logprobs."""


@dataclass(frozen=True)
class Weights:
    version: int
    name: str
    """Unique to these values, within and across runs. A step that changes nothing keeps the name before it."""
    folder: Path | None
    """A peft adapter, or else a model in safetensors. It appears whole or not at all."""
    is_adapter: bool
    canary: list[float] | None = None
    """The learner's logprobs of `CANARY_IDS[1:]`, in float32 at temperature 1. None where there is no learner."""
    checksum: int | None = None
    """`checksum_of` the full weights as they are stored or sent."""
    tensors: Mapping[str, Any] | None = field(default=None, repr=False, compare=False)
    """The full weights themselves, in place of a folder, under a checkpoint's names."""
    rounding: str = "float32"
    """The format that full weights were cast to, or in which the learner holds an adapter's base."""

    @property
    def is_full(self) -> bool:
        """Whether they replace the model's own. With neither folder nor tensors, they are the base model."""
        return not self.is_adapter and (self.folder is not None or self.tensors is not None)


class Replica(Engine, Protocol):
    """An engine with its own copy of the weights."""

    dtype: str
    """The arithmetic that it holds them in."""

    @property
    def busy_seconds(self) -> float:
        """For how long it has had calls to work on."""

    async def load(self, weights: Weights) -> None:
        """Calls that begin after this returns use `weights`, and calls in flight go on.

        Raises `StaleWeights` if the engine does not then compute what the learner does.
        """
