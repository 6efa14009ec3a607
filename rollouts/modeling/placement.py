"""Gives each tensor its format and its device as it is read, so that no wider or whole copy of a model exists."""

import os
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import (
    register_module_module_registration_hook,
    register_module_parameter_registration_hook,
)

from rollouts.modeling.narrow import BaseWeights, is_matrix, takes_nf4, to_nf4

os.environ["HF_DEACTIVATE_ASYNC_LOAD"] = "1"  # Or transformers' threads would read all tensors ahead.


class Shard(NamedTuple):
    """Which of equal runs of each matrix's rows a process keeps, as FSDP cuts them."""

    rank: int
    ranks: int

    def rows_of(self, weight: Tensor) -> slice:
        size = -(-len(weight) // self.ranks)
        return slice(self.rank * size, (self.rank + 1) * size)


@contextmanager
def placing(
    layer_classes: set[type], base_weights: BaseWeights, device: torch.device | str, shard: Shard | None
) -> Iterator[None]:
    """Acts on the parameters that this thread sets meanwhile. NF4 and shards are for those in the given layers."""
    thread, in_layers, read_raw = threading.get_ident(), set(), set()

    def note_layer(parent: nn.Module, name: str, module: Any) -> None:
        if type(module) in layer_classes:
            in_layers.update(module.modules())
        if name == "dt_proj":  # Mamba reads this small matrix itself.
            read_raw.add(module)

    def place(layer: nn.Module, name: str, loaded: Any) -> nn.Parameter | None:
        is_read = getattr(loaded, "_is_hf_initialized", False) and not hasattr(loaded, "is_placed")
        if threading.get_ident() != thread or not is_read:
            return None
        weight, is_large = loaded.detach(), is_matrix(layer, loaded) and layer not in read_raw
        if is_large and base_weights == "nf4" and layer in in_layers and takes_nf4(layer, weight):
            weight = to_nf4(weight.to(device))
        elif weight.is_floating_point():
            dtype = torch.bfloat16 if is_large and base_weights != "float32" else torch.float32
            weight = weight.to(device, dtype, copy=not shard)  # A copy lets go of the mapped file.
        placed: Any = nn.Parameter(weight, requires_grad=weight.dtype == torch.float32)
        if shard and is_large and layer in in_layers:
            # The stand-in takes no memory. Its one value still tells one model from another.
            placed.data = weight.flatten()[:1024].sum().to(weight.dtype).expand(weight.shape)
            layer.__dict__.setdefault("own_rows", {})[name] = (
                shard.rows_of(weight),
                weight[shard.rows_of(weight)].clone(),
            )
        placed.is_placed = placed._is_hf_initialized = True
        return placed

    with (
        register_module_module_registration_hook(note_layer),
        register_module_parameter_registration_hook(place),  # type: ignore[arg-type]
    ):
        yield


def fill_own_rows(layer: nn.Module) -> None:
    """Call it just before FSDP cuts the layer. The other ranks' rows are zeros, which it then drops."""
    for module in layer.modules():
        for name, (rows, values) in vars(module).pop("own_rows", {}).items():
            weight = getattr(module, name)
            weight.data = torch.zeros(weight.shape, dtype=weight.dtype)
            weight.data[rows] = values
