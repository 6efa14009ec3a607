"""The torch engine in another process than the learner, and so with weights of its own."""

import asyncio
from pathlib import Path
from typing import Any

import torch

from rollouts.engines.config import EngineConfig
from rollouts.engines.torch_engine import TorchEngine
from rollouts.engines.weight_check import ROUNDING, WeightCheck
from rollouts.engines.weights import CANARY_IDS, Weights
from rollouts.errors import CoppiceError
from rollouts.modeling.adapters import attach_adapter, read_adapter
from rollouts.modeling.device import on_device
from rollouts.modeling.language_model import LanguageModel
from rollouts.modeling.loading import load_module


class TorchReplica(TorchEngine):
    def __init__(self, model: LanguageModel, config: EngineConfig) -> None:
        super().__init__(
            model,
            max_batch=config.max_batch,
            cache_tokens=config.cache_tokens,
            context_length=config.context_length,
        )
        self._held: str | None = None
        self._adapter: Any = None
        self.dtype = "bfloat16" if model.bfloat16 else "float32"
        self._check = WeightCheck("The torch engine", ROUNDING[self.dtype])

    async def load(self, weights: Weights) -> None:
        """Files are read while sampling goes on. Only the copy takes a turn on the device."""
        is_own = self._held is None and weights.folder == Path(self._model.module.name_or_path)
        tensors = (
            None if is_own or weights.name == self._held else await asyncio.to_thread(self._read, weights)
        )
        await on_device(self._take, weights, tensors)

    def _read(self, weights: Weights) -> dict[str, torch.Tensor]:
        folder = _folder_of(weights)
        if weights.is_adapter:
            return read_adapter(self._model.module, folder)
        # Through transformers, since a checkpoint may name and split tensors otherwise than the module does.
        return dict(load_module(folder, self._model.name).named_parameters())

    @torch.no_grad()
    def _take(self, weights: Weights, tensors: dict[str, torch.Tensor] | None) -> None:
        if tensors is not None:
            if weights.is_adapter:
                self._adapt(_folder_of(weights), tensors)
            else:
                for name, parameter in self._model.module.named_parameters():
                    parameter.copy_(tensors[name])
            may_round_away = weights.is_full and weights.rounding != "float32"
            self._check.check(weights, self._model.exact_logprobs(CANARY_IDS), may_round_away=may_round_away)
        self._held, self._model.version = weights.name, weights.version

    def _adapt(self, folder: Path, tensors: dict[str, torch.Tensor]) -> None:
        import peft  # It takes a second to import.

        if self._adapter is None:
            self._adapter = attach_adapter(self._model.module, folder)
        peft.set_peft_model_state_dict(self._adapter, tensors)


def _folder_of(weights: Weights) -> Path:
    if weights.folder is None:
        raise CoppiceError("The torch engine takes its weights from a folder, and none was written.")
    return weights.folder
