"""Shards a model's layers over the ranks with FSDP2.

accelerate's own wrapping hooks the whole model's forward pass, which the learner never calls: it runs the body
once and the head in chunks. So the body is the root here, and what lies outside its layers stays whole.
"""

from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from rollouts.errors import CoppiceError
from rollouts.modeling.language_model import LanguageModel
from rollouts.modeling.narrow import is_matrix
from rollouts.modeling.placement import fill_own_rows


def shard(model: LanguageModel, mesh: DeviceMesh, device: torch.device) -> None:
    """Moves a model that was loaded as a `Shard` to `device`, one layer at a time. Every rank must call it."""
    if not model.layers:
        raise CoppiceError(f"learner.strategy: model '{model.name}' has no layers that fsdp could shard.")
    # Frozen matrices have their own format. Trained ones travel in bfloat16, and their gradients in float32.
    is_mixed = model.bfloat16 and model.module.get_input_embeddings().weight.requires_grad
    policy = MixedPrecisionPolicy(
        torch.bfloat16 if is_mixed else None, torch.float32, cast_forward_inputs=False
    )
    for layer in reversed(model.layers):  # Inner ones first, where layers nest.
        fill_own_rows(layer)
        sharded: Any = fully_shard(
            layer, mesh=mesh, mp_policy=policy, ignored_params=_small(layer) if is_mixed else None
        )
        # A sum and not a mean: each token's weight has the whole step's denominators in it already.
        sharded.set_gradient_divide_factor(1.0)
        sharded.set_force_sum_reduction_for_comms(True)
        sharded.set_reduce_scatter_unused_params(True)  # Ranks may route their tokens to different experts.
    whole = {each for each in model.module.parameters() if not is_sharded(each)}
    for tensor in chain(whole, model.module.buffers()):
        tensor.data = tensor.data.to(device)
    fully_shard(model.body, mesh=mesh, ignored_params=whole)
    model.device = device
    # FSDP notes in its first pass which parameters train, so that must not be a pass without the adapter.
    model.check()


def _small(layer: nn.Module) -> set[nn.Parameter]:
    """Norms and routers, which stay whole and in float32."""
    named = ((each, weight) for each in layer.modules() for weight in each.parameters(recurse=False))
    return {weight for each, weight in named if not is_matrix(each, weight)}


def is_sharded(tensor: Tensor) -> bool:
    return isinstance(tensor, DTensor)


def own_part(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def gathered(tensor: Tensor) -> Tensor:
    """Every rank must call it."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def placed_like(parameter: Tensor, whole: Tensor) -> Tensor:
    """A copy of as much of `whole` as this rank holds of `parameter`."""
    copy = whole.to(parameter.device, copy=True)
    if isinstance(parameter, DTensor):
        return distribute_tensor(copy, parameter.device_mesh, parameter.placements, src_data_rank=None)
    return copy
