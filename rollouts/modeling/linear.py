"""Linear layers whose weights may be narrow, and that go through oneDNN on a CPU.

torch sends float32 products to MKL, which takes a slow path on AMD processors and on batches of a few rows.
The arithmetic is the same float32 either way.
"""

import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from rollouts.modeling.limits import WIDENED_AT_ONCE
from rollouts.modeling.narrow import compute_dtype, full_shape, widened

# oneDNN and torch each keep a compiled kernel for every batch size that they meet. Ours changes all the
# time, and at their default of 1,024 kernels the process grows by hundreds of megabytes.
os.environ.setdefault("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "128")
os.environ.setdefault("LRU_CACHE_CAPACITY", "1")
USUAL_ROWS = 32


def product(left: Tensor, right: Tensor, bias: Tensor | None = None) -> Tensor:
    """`left @ right.T + bias`."""
    result: Tensor = torch.ops.mkldnn._linear_pointwise(left, right, bias, "none", [], "")
    return result


@functools.cache
def _onednn_works() -> bool:
    try:
        packed = torch.ops.mkldnn._reorder_linear_weight(torch.ones(4, 3), USUAL_ROWS)
        return torch.cpu._is_avx2_supported() and product(torch.ones(2, 3), packed).sum().item() == 24
    except (AttributeError, RuntimeError):  # The operators are private, so a later torch may lack them.
        return False


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        # A frozen layer, as under LoRA, need not keep its inputs.
        context.save_for_backward(inputs if weight.requires_grad else None, weight)
        return product(inputs, weight, bias)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        inputs, weight = context.saved_tensors
        rows = gradients[0].reshape(-1, len(weight))
        of_inputs, of_weight, of_bias = context.needs_input_grad
        return (
            product(gradients[0], weight.T) if of_inputs else None,
            product(rows.T, inputs.reshape(len(rows), -1).T) if of_weight else None,
            rows.sum(0) if of_bias else None,
        )


def suits_onednn(inputs: Tensor, weight: Tensor) -> bool:
    plain = inputs.is_cpu and inputs.dtype == weight.dtype == torch.float32 and inputs.numel() > 0
    return plain and not torch.is_autocast_enabled("cpu") and _onednn_works()


class _NarrowLinear(torch.autograd.Function):
    """Keeps the frozen weight as it is for the backward pass, and not its wide copy."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
        context.save_for_backward(weight)
        return _narrow_product(inputs, weight, dtype)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        parts = _in_parts(*context.saved_tensors)
        pairs = zip(gradients[0].split(len(parts[0]), -1), parts, strict=True)
        return (
            functools.reduce(torch.add, (linear(each, widened(part, each.dtype).T) for each, part in pairs)),
            None,
            None,
        )


def _in_parts(weight: Tensor) -> tuple[Tensor, ...]:
    return weight.split(max(1, WIDENED_AT_ONCE[weight.device.type] // full_shape(weight)[1]))


def _narrow_product(inputs: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    inputs = inputs.to(dtype)
    products = [linear(inputs, widened(part, dtype)) for part in _in_parts(weight)]
    return torch.cat(products, -1) if len(products) > 1 else products[0]


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if weight.element_size() < (dtype := compute_dtype(inputs)).itemsize and weight.dtype != inputs.dtype:
        outputs: Tensor = _NarrowLinear.apply(inputs, weight, dtype)
        return outputs if bias is None else outputs + bias.to(dtype)
    if not suits_onednn(inputs, weight):
        return nn.functional.linear(inputs, weight, bias)
    return _Linear.apply(inputs, weight, bias) if torch.is_grad_enabled() else product(inputs, weight, bias)


class PackedWeights:
    """Copies of a model's weights in the layout of oneDNN's kernels, which it otherwise makes for every product.

    They make a decoding pass a quarter faster. They are right only until the weights change.
    """

    def __init__(self) -> None:
        self._copies: dict[nn.Module, Tensor] = {}

    @contextmanager
    def in_use(self) -> Iterator[None]:
        token = _packed.set(self)
        try:
            yield
        finally:
            _packed.reset(token)

    def of(self, layer: nn.Linear) -> Tensor:
        if layer not in self._copies:
            self._copies[layer] = torch.ops.mkldnn._reorder_linear_weight(layer.weight, USUAL_ROWS)
        return self._copies[layer]

    def forget(self) -> None:
        self._copies.clear()


_packed: ContextVar[PackedWeights | None] = ContextVar("packed", default=None)


@contextmanager
def without_packing() -> Iterator[None]:
    """For layers that a decoding pass seldom runs, whose copies would only take memory."""
    token = _packed.set(None)
    try:
        yield
    finally:
        _packed.reset(token)


class FastLinear(nn.Linear):
    frozen_update: tuple[Tensor, Tensor] | None = None
    """The two factors of an adapter that is part of the model. Added to narrow weights, it would round away."""

    def forward(self, input: Tensor) -> Tensor:
        if (packed := _packed.get()) and suits_onednn(input, self.weight):
            output = product(input, packed.of(self), self.bias)
        else:
            output = linear(input, self.weight, self.bias)
        if self.frozen_update:
            down, up = self.frozen_update = tuple(each.to(input.device) for each in self.frozen_update)  # type: ignore[assignment]
            return output + linear(linear(input, down), up)
        return output


def use_fast_linear(model: nn.Module) -> None:
    for module in model.modules():
        if type(module) is nn.Linear:
            module.__class__ = FastLinear
