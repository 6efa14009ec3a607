"""Model FLOPs: three times the forward pass's matrix products, with no padding and no recomputation."""

import math
import time
from collections.abc import Iterable
from typing import Any

import torch

from rollouts.modeling.architecture import layer_config
from rollouts.modeling.attention import layer_window
from rollouts.modeling.language_model import LanguageModel
from rollouts.modeling.linear import linear
from rollouts.modeling.narrow import full_shape


class FlopCounter:
    def __init__(self, model: LanguageModel) -> None:
        config, body = model.config, model.body
        tables = {id(each.weight) for each in body.modules() if isinstance(each, torch.nn.Embedding)}
        experts = getattr(config, "num_experts", None) or getattr(config, "num_local_experts", None)
        routed = (
            getattr(config, "num_experts_per_tok", None) or getattr(config, "top_k_experts", None) or 1
        ) / (experts or 1)
        self._per_token = 2 * sum(
            math.prod(full_shape(parameter)) * (routed if ".experts." in name else 1)
            for name, parameter in body.named_parameters()
            if id(parameter) not in tables
        )
        self._per_logit_row = 2 * model.module.get_output_embeddings().weight.numel()
        kinds = getattr(config, "layer_types", None) or ["full_attention"] * config.num_hidden_layers
        self._attention = [
            (_per_pair(layer_config(config, layer)), layer_window(config, layer))
            for layer, kind in enumerate(kinds)
            if kind in ("full_attention", "sliding_attention", "chunked_attention")
        ]

    def training(self, spans: Iterable[tuple[int, int]], logit_rows: float) -> float:
        """For the tokens at each span of depths, from its start up to its end."""
        total = self._per_logit_row * logit_rows
        for start, end in spans:
            total += self._per_token * (end - start)
            total += sum(
                cost * (_pairs(end, window) - _pairs(start, window)) for cost, window in self._attention
            )
        return float(3 * total)


def _per_pair(layer: Any) -> int:
    heads = getattr(layer, "num_attention_heads", 0)
    return int(4 * heads * (getattr(layer, "head_dim", None) or layer.hidden_size // max(heads, 1)))


def _pairs(length: int, window: int | None) -> int:
    """How many query-key pairs a row of this length has in one layer."""
    seen = min(length, window or length)
    return seen * (seen + 1) // 2 + (length - seen) * seen


@torch.no_grad()
def peak_flops(model: LanguageModel) -> float:
    """The device's best rate at a large matrix product. It is measured, since a CPU has no data sheet."""
    size = 4096 if model.device.type == "cuda" else 1024
    matrix = torch.ones(size, size, device=model.device, dtype=torch.bfloat16 if model.bfloat16 else None)
    seconds = []
    for _ in range(8):
        began = time.perf_counter()
        linear(matrix, matrix)[0, 0].item()  # Reading a value waits for a GPU.
        seconds.append(time.perf_counter() - began)
    return 2 * size**3 / min(seconds)
