"""What every engine offers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Protocol

from pydantic import Field

from rollouts.images.image import Image
from rollouts.schema import Settings
from rollouts.types import Call


class Sampling(Settings):
    """The sampling parameters for generation."""

    temperature: float = Field(1.0, ge=0, le=10)
    """0 is greedy, which only an evaluation may use."""
    max_tokens: int = Field(256, ge=1, le=1_000_000)
    """The longest completion, in tokens. In a multi-turn rollout it limits each turn."""
    top_p: float = Field(1.0, gt=0, le=1)
    """Nucleus sampling: keep the likeliest tokens that hold this much probability. Evaluation only."""
    top_k: int | None = Field(None, ge=1, le=10_000_000)
    """Sample from this many of the likeliest tokens. Evaluation only."""


@dataclass(frozen=True)
class Request:
    prompt_ids: list[int]
    sampling: Sampling
    stop_ids: frozenset[int]
    seed: int
    top_logprobs: int = 0
    """How many of the likeliest tokens to record at each position."""
    stop_when: Callable[[list[int]], bool] | None = None
    """Takes the output after each token, on any thread. Once it is true, the caller wants no more tokens."""
    images: Mapping[str, Image] = field(default_factory=dict, repr=False)
    """By hash, those whose tokens are in the prompt."""
    seen_tokens: int = 0
    """How many of the prompt's first tokens were the prompt of its rollout's call before."""

    def ends_with(self, output_ids: list[int]) -> bool:
        return output_ids[-1] in self.stop_ids or bool(self.stop_when and self.stop_when(output_ids))


class Engine(Protocol):
    @property
    def context_length(self) -> int:
        """The most tokens that a prompt and its output may have together."""

    async def generate(self, request: Request) -> Call:
        """Samples one continuation, the stop token included. Cancelling it aborts the generation."""
