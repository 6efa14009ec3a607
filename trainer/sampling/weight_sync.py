"""Writes the learner's weights where engines with a copy of their own can fetch them."""

import asyncio
import secrets
import shutil
from collections import deque
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from transformers.core_model_loading import revert_weight_conversion

from rollouts.engines.checksum import checksum_of
from rollouts.engines.weights import Weights
from rollouts.errors import CoppiceError
from trainer.config import RunConfig
from trainer.learner.learner import Learner


def live_versions(config: RunConfig) -> int:
    """A call keeps its adapter to its end. Full weights are needed only by an engine that is still reading them."""
    return config.max_staleness + 2 if config.lora else 2


def as_checkpoint(
    module: Any, state: dict[str, torch.Tensor], dtype: torch.dtype, *, is_sent: bool
) -> dict[str, torch.Tensor]:
    """Named and split as in a checkpoint. What is sent must outlast the next update, in case its server restarts."""
    device = None if is_sent else "cpu"
    cast = {name: state[name].to(device, dtype, copy=is_sent) for name, _ in module.named_parameters()}
    # A checkpoint also has some buffers, such as Gemma 4's scales.
    cast |= {name: state[name].to(device) for name, _ in module.named_buffers() if name in state}
    return {name: each.contiguous() for name, each in revert_weight_conversion(module, cast).items()}


class WeightSync:
    def __init__(self, learner: Learner, config: RunConfig, folder: Path, dtype: str) -> None:
        self._learner, self._config, self._folder = learner, config, folder
        self._dtype: torch.dtype = getattr(torch, dtype)
        is_narrow = learner.models.base_weights != "float32"
        self._rounding = dtype if not config.lora else "bfloat16" if is_narrow else "float32"
        # Versions repeat between attempts and runs, and a server may outlive both.
        self._mark = secrets.token_hex(4)
        self._latest: Weights | None = None
        self._written: deque[Path] = deque()

    async def publish(self, *, changed: bool) -> Weights:
        """The caller keeps the weights as they are until this returns."""
        version = self._learner.models.policy.version
        if self._latest and (not changed or self._latest.version == version):
            return replace(self._latest, version=version)
        name = f"version-{version}-{self._mark}"
        canary = await self._learner.canary()
        weights = Weights(version, name, None, bool(self._config.lora), canary, rounding=self._rounding)
        if not weights.is_adapter:
            module, state = self._learner.models.policy.module, await self._learner.whole_state()
            is_sent = self._config.engine.vllm.weight_transfer == "nccl"
            tensors = await asyncio.to_thread(as_checkpoint, module, state, self._dtype, is_sent=is_sent)
            checksum = await asyncio.to_thread(lambda: sum(map(checksum_of, tensors.values())))
            weights = replace(weights, tensors=tensors, checksum=checksum)
        if self._config.engine.vllm.weight_transfer == "folder":
            weights = replace(weights, folder=await self._write(weights), tensors=None)
        self._latest = weights
        return weights

    async def _write(self, weights: Weights) -> Path:
        folder, partial = self._folder / weights.name, self._folder / f"{weights.name}.partial"
        try:
            partial.mkdir(parents=True)
            if weights.tensors is None:
                await self._learner.save_adapter(partial)
            else:
                self._learner.models.policy.module.config.save_pretrained(partial)
                file = partial / "model.safetensors"
                await asyncio.to_thread(save_file, dict(weights.tensors), file, {"format": "pt"})
            partial.rename(folder)
        except (OSError, SafetensorError) as error:
            raise CoppiceError(f"The weights could not be published in {self._folder}: {error}") from error
        self._written.append(folder)
        if len(self._written) > live_versions(self._config):
            await asyncio.to_thread(shutil.rmtree, self._written.popleft(), ignore_errors=True)
        return folder
