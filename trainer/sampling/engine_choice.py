"""Chooses what samples, and where."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

import torch

from rollouts.engines.vllm.install import HOW_TO_COMPILE, HOW_TO_INSTALL, has_c_compiler, vllm_python
from rollouts.errors import CoppiceError
from trainer.config import EvaluationConfig, RunConfig
from trainer.memory.images import expects_images
from trainer.memory.needs import USUAL, Device, Workload, learner_needs, server_needs
from trainer.memory.plan import split_memory
from trainer.memory.reading import read_shape, teacher_shape
from trainer.sampling.vllm_limits import obstacles

IN_PLACE_OF_VLLM = "The torch engine samples in place of vLLM"


@dataclass(frozen=True)
class Choice:
    kind: Literal["torch", "vllm"]
    gpus: list[str]
    """The server's entries of CUDA_VISIBLE_DEVICES."""
    memory_share: float | None
    why: str | None
    """For the user, where `auto` would have liked vLLM and could not take it."""
    takes_images: bool = False


class _Obstacle(Exception):
    """Why vLLM cannot be used, and what would change that."""


def choose_engine(
    config: RunConfig | EvaluationConfig,
    folder: Path,
    *,
    learner_gpus: int,
    adapter: Path | None = None,
    images: bool = False,
) -> Choice:
    """`learner_gpus` is how many of the visible GPUs, from the first on, a learner in this job uses.

    `adapter` is one that is to be evaluated on the model in `folder`. `images` says that prompts have some.
    """
    engine, gpus = config.engine, {} if config.device == "cpu" else visible_gpus()
    if engine.kind == "torch" or not (engine.needs_vllm or gpus):
        return Choice("torch", [], None, None)
    images |= expects_images(config)
    try:
        if reason := next(
            obstacles(config, folder, adapter, on_gpu=bool(gpus) and not engine.vllm.urls, images=images),
            None,
        ):
            raise _Obstacle(reason)
        return replace(_vllm(config, folder, gpus, learner_gpus, images), takes_images=images)
    except _Obstacle as obstacle:
        if engine.needs_vllm:
            raise CoppiceError(f"vLLM cannot be used, because {obstacle}") from None
        return Choice("torch", [], None, f"{IN_PLACE_OF_VLLM}, because {obstacle}")


def visible_gpus() -> dict[str, int]:
    """Each one's bytes of memory, by the name under which another process can be given it."""
    count, listed = torch.cuda.device_count(), os.environ.get("CUDA_VISIBLE_DEVICES")
    names = [name.strip() for name in listed.split(",")] if listed else [str(each) for each in range(count)]
    return {names[index]: torch.cuda.get_device_properties(index).total_memory for index in range(count)}


def _vllm(
    config: RunConfig | EvaluationConfig, folder: Path, gpus: dict[str, int], learner_gpus: int, images: bool
) -> Choice:
    engine, work = config.engine, Workload(image_tokens=USUAL.prompt_tokens if images else 0)
    if engine.vllm.urls:
        return Choice("vllm", [], None, None)
    if not (python := vllm_python()):
        raise _Obstacle(f"it is not installed. {HOW_TO_INSTALL}")
    if not gpus:
        return Choice("vllm", [], None, None)
    if not has_c_compiler(python):
        raise _Obstacle(
            f"it builds its GPU kernels with a C compiler, and this worker has none. {HOW_TO_COMPILE}"
        )
    first, count = learner_gpus if engine.server_has_own_devices else 0, engine.vllm.tensor_parallel
    if len(taken := list(gpus)[first : first + count]) < count:
        raise _Obstacle(
            f"the run needs {first + count} GPUs, {count} of them for the server alone, and has {len(gpus)}. "
            "Lower engine.vllm.tensor_parallel, or unset engine.vllm.own_devices."
        )
    model, learner = read_shape(folder), {}
    has_bfloat16 = torch.cuda.get_device_properties(0).major >= 8  # Or `auto` gives the learner float32.
    gpu = Device("cuda", min(gpus[name] for name in taken), has_bfloat16=has_bfloat16)
    share = engine.vllm.memory_share
    if isinstance(config, RunConfig) and first < learner_gpus:
        learner = learner_needs(config, model, gpu, teacher_shape(config), work)
    split = split_memory(gpu.memory_bytes, learner, server_needs(config, model, gpu, work), share)
    if not split.fits:
        where = "beside the learner" if learner else "on the GPU"
        given = f" with engine.vllm.memory_share at {share:g}" if share else ""
        raise _Obstacle(
            f"it does not fit {where}{given}. {split.figures()} {_remedies(config, bool(learner))}"
        )
    return Choice("vllm", taken, split.share, None)


def _remedies(config: RunConfig | EvaluationConfig, is_shared: bool) -> str:
    remedies = ["unset engine.vllm.memory_share"] if config.engine.vllm.memory_share else []
    remedies += ["lower engine.context_length or engine.max_batch"]
    if is_shared and isinstance(config, RunConfig):
        remedies += [
            f"set {name}" for name in ("lora", "gradient_checkpointing") if not getattr(config, name)
        ]
        remedies += ["lower token_budget", "or give vLLM another GPU by engine.vllm.own_devices"]
    else:
        remedies += ["or raise engine.vllm.tensor_parallel"]
    return f"To make room, {', '.join(remedies)}."
