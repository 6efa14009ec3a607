"""RMS norms and gated MLPs that pass over memory less often, and keep less for the backward pass.

A layer is replaced only if it looks like one of these and gives the same result on a sample.
"""

import copy
import functools
import inspect
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import rms_norm, silu


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        squares = torch.linalg.vector_norm(inputs, dim=-1, keepdim=True).square_()
        scale = squares.div_(len(weight)).add_(epsilon).rsqrt_()
        context.save_for_backward(inputs, weight, scale)
        return (inputs * scale).mul_(weight)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight, scale = context.saved_tensors
        scaled = gradients[0] * scale
        products = (scaled * inputs).flatten(0, -2)
        along_inputs = (products @ weight).view_as(scale) * scale.square() / len(weight)
        of_weight = products.sum(0) if context.needs_input_grad[1] else None
        return scaled.mul_(weight).addcmul_(inputs, along_inputs, value=-1), of_weight, None


class _Gate(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, gate: Tensor, values: Tensor) -> Tensor:
        context.save_for_backward(gate, values)
        return silu(gate).mul_(values)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, Tensor]:
        gate, values = context.saved_tensors
        return torch.ops.aten.silu_backward(gradients[0] * values, gate), silu(gate).mul_(gradients[0])


def _norm(layer: Any, inputs: Tensor) -> Tensor:
    weight = layer.weight.to(
        torch.promote_types(layer.weight.dtype, torch.float32)
    )  # FSDP may have rounded it.
    inputs, epsilon = inputs.to(weight.dtype), layer.variance_epsilon
    if inputs.is_cpu:  # torch has a fused kernel for GPUs only.
        return _RmsNorm.apply(inputs, weight, epsilon)
    return rms_norm(inputs, weight.shape, weight, epsilon)


def _gated_mlp(layer: Any, inputs: Tensor) -> Tensor:
    outputs: Tensor = layer.down_proj(_Gate.apply(layer.gate_proj(inputs), layer.up_proj(inputs)))
    return outputs


@torch.no_grad()
def fuse_layers(model: Any) -> None:
    for layer in model.modules():
        if hasattr(layer, "variance_epsilon") and getattr(getattr(layer, "weight", None), "ndim", 0) == 1:
            if _does_the_same(layer, _norm, layer.weight):
                layer.forward = functools.partial(_norm, layer)
        elif isinstance(getattr(layer, "gate_proj", None), nn.Linear) and hasattr(layer, "up_proj"):
            # Without its matrices, which may be narrow or on other ranks.
            bare = copy.copy(layer)
            stand_ins = {"gate_proj": nn.Identity(), "up_proj": nn.Softsign(), "down_proj": nn.Identity()}
            vars(bare).update(stand_ins)
            if _does_the_same(bare, _gated_mlp, torch.ones(16)):
                layer.forward = functools.partial(_gated_mlp, layer)


def _does_the_same(layer: Any, forward: Callable[[Any, Tensor], Tensor], like: Tensor) -> bool:
    # Off centre and large, so that a layer which centres or clamps its values gives itself away.
    sample = (torch.arange(2 * len(like)).sin().view(1, 2, -1) + 0.5).to(like)
    sample[0, 1] *= 100
    with suppress(AttributeError, RuntimeError, TypeError):  # It is of another kind after all.
        takes_one = len(inspect.signature(layer.forward).parameters) == 1
        return takes_one and torch.allclose(forward(layer, sample), layer.forward(sample), 1e-4, 1e-6)
    return False
