"""Model FLOPs: three times the forward pass's matrix products, with no padding and no recomputation."""

import time
from collections.abc import Iterable

import torch

from rollouts.modeling.attention import layer_window
from rollouts.modeling.language_model import LanguageModel
from rollouts.modeling.linear import linear


class FlopCounter:
    def __init__(self, model: LanguageModel) -> None:
        config, module = model.config, model.module
        head = module.get_output_embeddings().weight
        tables = {id(each.weight) for each in module.modules() if isinstance(each, torch.nn.Embedding)}
        experts = getattr(config, "num_experts", None) or getattr(config, "num_local_experts", None)
        routed = getattr(config, "num_experts_per_tok", 1) / (experts or 1)
        self._per_token = 2 * sum(
            parameter.numel() * (routed if ".experts." in name else 1)
            for name, parameter in module.named_parameters()
            if id(parameter) not in tables and parameter is not head
        )
        self._per_logit_row = 2 * head.numel()
        heads = getattr(config, "num_attention_heads", 0)
        self._per_pair = 4 * heads * (getattr(config, "head_dim", None) or head.shape[1] // max(heads, 1))
        kinds = getattr(config, "layer_types", None) or ["full_attention"] * config.num_hidden_layers
        attending = (
            layer for layer, kind in enumerate(kinds) if kind in ("full_attention", "sliding_attention")
        )
        self._windows = [layer_window(config, layer) for layer in attending]

    def training(self, spans: Iterable[tuple[int, int]], logit_rows: float) -> float:
        """For the tokens at each span of depths, from its start up to its end."""
        total = self._per_logit_row * logit_rows
        for start, end in spans:
            pairs = sum(_pairs(end, window) - _pairs(start, window) for window in self._windows)
            total += self._per_token * (end - start) + self._per_pair * pairs
        return float(3 * total)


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
