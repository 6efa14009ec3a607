"""Puts a run's processes on devices, and says whether they fit."""

import math
from dataclasses import dataclass
from typing import Literal

from trainer.config import RunConfig
from trainer.memory.needs import (
    FIXED,
    GIB,
    USUAL,
    Device,
    Needs,
    Workload,
    collector_needs,
    context_of,
    learner_needs,
    server_needs,
)
from trainer.memory.shape import ModelShape

LARGEST_SHARE = 0.9
"""Of a GPU, for vLLM."""


@dataclass(frozen=True)
class Split:
    """Of one GPU between a learner and a vLLM server."""

    total: int
    learner: Needs
    server: Needs
    """The least that it can work with. Whatever more it gets becomes key-value cache."""
    share: float
    """The server's part of `total`."""

    @property
    def fits(self) -> bool:
        given = self.share * self.total
        return sum(self.server.values()) <= given <= self.total - sum(self.learner.values())

    def figures(self) -> str:
        learner = f", the learner needs {itemised(self.learner)}" if self.learner else ""
        return f"The GPU has {self.total / GIB:.1f} GiB{learner}, and vLLM needs {itemised(self.server)}."


def split_memory(total: int, learner: Needs, server: Needs, share: float | None = None) -> Split:
    """The server gets what the learner leaves, unless `share` is given."""
    left = math.floor(100 * (1 - sum(learner.values()) / total)) / 100
    return Split(total, learner, server, share or max(0.0, min(left, LARGEST_SHARE)))


@dataclass(frozen=True)
class Load:
    """All that one device holds."""

    title: str
    parts: Needs
    fits: bool

    @property
    def total(self) -> int:
        return sum(self.parts.values())


@dataclass(frozen=True)
class Plan:
    device: Device
    engine: Literal["torch", "vllm"]
    loads: list[Load]
    """The learner's first, then that of an engine with devices of its own, which are taken to be alike."""

    @property
    def fits(self) -> bool:
        return all(load.fits for load in self.loads)

    @property
    def peak(self) -> int:
        return max(load.total for load in self.loads)

    @property
    def is_hopeless(self) -> bool:
        """Whether the learner would not fit even with the shortest prompts and replies."""
        return sum(self.loads[0].parts.get(name, 0) for name in FIXED) > self.device.memory_bytes


def plan_memory(
    config: RunConfig,
    model: ModelShape,
    device: Device,
    teacher: ModelShape | None = None,
    work: Workload = USUAL,
) -> Plan:
    """`engine.kind: auto` takes vLLM where it fits, as the run will."""
    engine, memory, on_gpu = config.engine, device.memory_bytes, device.kind == "cuda"
    is_separate = config.placement == "separate"

    def load(title: str, parts: Needs) -> Load:
        return Load(title, parts, sum(parts.values()) <= memory)

    def learner(*, samples: bool = False) -> Needs:
        first = learner_needs(config, model, device, teacher, work, samples=samples)
        if on_gpu or config.learner.processes == 1:
            return first
        # A CPU's ranks share its memory.
        other, others = learner_needs(config, model, device, teacher, work), config.learner.processes - 1
        return {name: size + others * other.get(name, 0) for name, size in first.items()}

    if engine.vllm.urls:
        return Plan(device, "vllm", [load("Learner", learner())])
    is_alike = context_of(config, model) <= model.vllm_context and not (
        config.base_weights == "nf4" and config.lora
    )
    is_alike &= not (config.lora and config.train_vision_encoder)
    is_alike &= not model.is_adapter or bool(config.lora and not config.lora.stack)
    is_offered = engine.kind == "auto" and on_gpu and device.has_vllm and is_alike
    if engine.needs_vllm_installed or is_offered:
        alone, server = learner(), server_needs(config, model, device, work)
        is_apart = is_separate or (on_gpu and engine.server_has_own_devices)
        split = split_memory(memory, {} if is_apart else alone, server, engine.vllm.memory_share)
        if is_apart:
            loads = [load("Learner", alone), Load("vLLM", server, split.fits)]
        else:
            both = alone | {f"vLLM's {name}": size for name, size in server.items()}
            loads = [Load("Learner and vLLM", both, split.fits)]
        if split.fits or engine.needs_vllm_installed:
            return Plan(device, "vllm", loads)
    if is_separate:
        collector = collector_needs(config, model, device, work)
        return Plan(device, "torch", [load("Learner", learner()), load("Collector", collector)])
    return Plan(device, "torch", [load("Learner and torch engine", learner(samples=True))])


def itemised(needs: Needs) -> str:
    parts = ", ".join(f"{name} {size / GIB:.1f}" for name, size in needs.items())
    return f"{sum(needs.values()) / GIB:.1f} GiB ({parts})"
