"""Frozen weights that are held in bfloat16 or NF4, and widened one layer at a time to compute.

Only the large matrices are narrow. Norms, biases and the activations between layers stay in float32, so the
arithmetic is `precision`'s alone, and sampler and learner agree as closely as they do on float32 weights.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.pytorch_utils import Conv1D

from rollouts.errors import CoppiceError

BaseWeights = Literal["float32", "bfloat16", "nf4"]
NARROWEST_FIRST: tuple[BaseWeights, ...] = ("nf4", "bfloat16", "float32")
BLOCK = 64
"""NF4 weights share a float32 scale in blocks of this many, as in bitsandbytes' own layers."""
BLOCK_BYTES = BLOCK // 2 + 4


def is_matrix(layer: nn.Module, weight: Tensor) -> bool:
    """Whether it is one that we know how to widen: a linear layer's, an embedding's, or stacked experts'."""
    return (weight.ndim == 2 and _has_plain_matrix(layer)) or (weight.ndim == 3 and _holds_experts(layer))


def takes_nf4(layer: nn.Module, weight: Tensor) -> bool:
    """A matrix with few rows, such as a router's, saves little and matters much. peft misreads a packed Conv1D."""
    return not isinstance(layer, Conv1D) and weight.shape[-1] % BLOCK == 0 and weight.shape[-2] >= BLOCK


def bitsandbytes(setting: str = "base_weights: nf4") -> Any:
    try:
        import bitsandbytes
    except ImportError:
        raise CoppiceError(
            f"{setting} needs bitsandbytes, which this worker lacks. Install Coppice with the extra `bitsandbytes`."
        ) from None
    return bitsandbytes


def to_nf4(weight: Tensor) -> Tensor:
    """Each row becomes its codes and then its scales, as bytes. So it can be sharded or sliced by rows."""
    if weight.ndim > 2:  # One expert at a time, since the quantiser takes several times its input.
        return torch.stack([to_nf4(each) for each in weight])
    parts = []
    for rows in weight.split(max(1, 2**22 // weight.shape[1])):
        codes, state = bitsandbytes().functional.quantize_4bit(
            rows.contiguous(), blocksize=BLOCK, quant_type="nf4"
        )
        parts.append(
            torch.cat([codes.view(len(rows), -1), state.absmax.view(len(rows), -1).view(torch.uint8)], 1)
        )
    return torch.cat(parts)


def full_shape(weight: Tensor) -> tuple[int, ...]:
    *rows, width = weight.shape or (1,)
    return *rows, width // BLOCK_BYTES * BLOCK if weight.dtype == torch.uint8 else width


def widened(weight: Tensor, dtype: torch.dtype) -> Tensor:
    if weight.dtype != torch.uint8:
        return weight.to(dtype)
    shape, functional = full_shape(weight), bitsandbytes().functional
    codes, scales = (part.contiguous() for part in weight.tensor_split([shape[-1] // 2], -1))
    flat = torch.Size([math.prod(shape[:-1]), shape[-1]])
    state = functional.QuantState(scales.view(torch.float32).flatten(), flat, None, BLOCK, "nf4", dtype)
    values: Tensor = functional.dequantize_4bit(codes.view(-1, 1), state, blocksize=BLOCK, quant_type="nf4")
    return values.view(shape)


def compute_dtype(inputs: Tensor) -> torch.dtype:
    kind = inputs.device.type
    if torch.is_autocast_enabled(kind):
        return torch.get_autocast_dtype(kind)
    return torch.promote_types(inputs.dtype, torch.float32)


def widen_on_use(model: nn.Module) -> None:
    """For the layers that `FastLinear` does not cover. Experts need it in float32 too: autocast passes them by."""
    for layer in model.modules():
        if "forward" in vars(layer):
            continue
        if isinstance(layer, nn.Embedding):
            if layer.weight.dtype == torch.bfloat16:
                layer.forward = functools.partial(_looked_up, layer, layer.forward)  # type: ignore[method-assign]
        elif isinstance(layer, Conv1D) or _holds_experts(layer):
            layer.forward = functools.partial(_on_widened, layer, layer.forward)


def _has_plain_matrix(layer: nn.Module) -> bool:
    is_linear = type(layer) is nn.Linear or hasattr(
        layer, "frozen_update"
    )  # Other subclasses may read it raw.
    return is_linear or isinstance(layer, nn.Embedding | Conv1D)


def _holds_experts(layer: nn.Module) -> bool:
    return hasattr(layer, "num_experts") and isinstance(getattr(layer, "down_proj", None), Tensor)


def _looked_up(layer: nn.Embedding, forward: Callable[..., Tensor], *args: Any, **kwargs: Any) -> Tensor:
    if scale := getattr(layer, "scalar_embed_scale", None):  # Gemma would round it to the table's format.
        return nn.Embedding.forward(layer, *args).float() * float(scale)
    return forward(*args, **kwargs).float()


def _on_widened(
    layer: nn.Module, forward: Callable[..., Tensor], inputs: Tensor, *args: Any, **kwargs: Any
) -> Any:
    dtype, own = compute_dtype(inputs), layer.named_parameters(recurse=False)
    if not (others := {name: each for name, each in own if each.dtype != dtype and is_matrix(layer, each)}):
        return forward(inputs, *args, **kwargs)

    def run(*args: Any) -> Tensor:
        vars(layer).update(
            {name: widened(each, dtype) for name, each in others.items()}
        )  # They hide the parameters.
        try:
            return forward(*args, **kwargs)
        finally:
            for name in others:
                del vars(layer)[name]

    # Or the backward pass would keep every layer's wide copy.
    return (
        checkpoint(run, inputs, *args, use_reentrant=False) if torch.is_grad_enabled() else run(inputs, *args)
    )
