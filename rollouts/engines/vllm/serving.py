"""What a run asks of vLLM."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollouts.engines.config import EngineConfig
from rollouts.engines.weights import CANARY_IDS

LORA_RANKS = (1, 8, 16, 32, 64, 128, 256, 320, 512)
"""The sizes in which vLLM sets room aside for an adapter."""
MOST_ADAPTERS_IN_A_BATCH = 8
"""Each takes memory on the device. Calls that need a further one wait in the server."""


@dataclass(frozen=True)
class Serving:
    name: str
    """The model, as the user named it."""
    folder: Path
    """The base model."""
    config: EngineConfig
    context_length: int
    lora_rank: int | None
    live_versions: int
    """How many adapters may be in use at once."""
    top_logprobs: int
    gpus: list[str]
    """The server's entries of CUDA_VISIBLE_DEVICES. Without any it runs on the CPU."""
    memory_share: float | None
    notify: Callable[[str], Awaitable[None]]
    report: Callable[[str], Awaitable[None]]
    """Sets the run's phase."""
    lora_layers: Sequence[str] = ()
    """The last parts of the adapted layers' names. Without any, the server prepares all its layers."""
    long_rope_from: int | None = None
    """Under LongRoPE, the longest context with which vLLM gives the learner's positions."""
    processor: Any = None
    """A vision-language model's `ImageProcessor`. The web process reads this file, and may not import that."""
    takes_images: bool = False
    """Whether the server loads its vision encoder. Without it, it is started anew when an image comes."""

    @property
    def server_context(self) -> int:
        return max(self.context_length, len(CANARY_IDS) + 1)


def dtype_of(config: EngineConfig, *, on_gpu: bool) -> str:
    """The arithmetic of a server that the worker starts."""
    return config.vllm.dtype if config.vllm.dtype != "auto" else "bfloat16" if on_gpu else "float32"


def adapter_room(rank: int) -> int | None:
    """The rank that vLLM keeps room for, or None where it has none so large."""
    return next((size for size in LORA_RANKS if size >= rank), None)


def adapter_slots(live_versions: int) -> int:
    """One more than are in use, so that a new adapter's canary need not wait for the oldest calls."""
    return min(live_versions + 1, MOST_ADAPTERS_IN_A_BATCH)
