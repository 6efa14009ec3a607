"""Attention for the large tiles of long prompts on a CPU, as plain products through oneDNN.

torch's fused kernel multiplies small blocks through MKL, and takes twice as long on an AMD processor.
Like it, this keeps no scores for the backward pass, and never holds more than a block of them.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from rollouts.modeling.limits import SCORES_AT_ONCE
from rollouts.modeling.linear import product, suits_onednn

LEAST_SCORES = 2**16
"""Of one key head. With fewer, the fused kernel's one call is quicker than these several."""


def pays(queries: Tensor, keys: Tensor) -> bool:
    return queries[0, ..., 0].numel() * keys.shape[2] >= LEAST_SCORES and suits_onednn(queries, keys)


def attend(queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float) -> Tensor:
    """Queries are [key heads, heads of each, nodes, width], and keys and values [key heads, 1, slots, width]."""
    outputs: Tensor = _Attention.apply(queries * scale, keys.squeeze(1), values.squeeze(1), mask)
    return outputs


def _blocks(queries: Tensor, keys: Tensor, mask: Tensor) -> Iterator[tuple[int, slice, Tensor]]:
    """A key head, some nodes, and their weights: [heads of each, nodes, slots]."""
    key_heads, sharing, nodes, _ = queries.shape
    stride = max(1, SCORES_AT_ONCE // (sharing * keys.shape[1]))
    for head, start in itertools.product(range(key_heads), range(0, nodes, stride)):
        some = slice(start, start + stride)
        yield head, some, product(queries[head, :, some], keys[head]).add_(mask[some]).softmax(-1)


def _over_nodes(left: Tensor, right: Tensor) -> Tensor:
    """`left.T @ right`, for a narrow `left`: oneDNN copies only its first operand to transpose it."""
    return product(left.flatten(0, 1).T, right.flatten(0, 1).T)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
        context.save_for_backward(queries, keys, values, mask)
        # These copies are not saved: the views are of a tensor that other tiles keep anyway.
        keys, values = keys.contiguous(), values.contiguous()
        outputs = queries.new_empty(*queries.shape[:-1], values.shape[-1])
        for head, some, weights in _blocks(queries, keys, mask):
            outputs[head, :, some] = product(weights, values[head].T)
        return outputs

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        queries, keys, values, mask = context.saved_tensors
        keys, values, of_queries = keys.contiguous(), values.contiguous(), torch.empty_like(queries)
        of_keys, of_values = (each.new_zeros(each.mT.shape) for each in (keys, values))
        for head, some, weights in _blocks(queries, keys, mask):
            of_outputs = gradients[0][head, :, some]
            of_weights = product(of_outputs, values[head])
            of_scores = torch._softmax_backward_data(of_weights, weights, -1, weights.dtype)
            of_queries[head, :, some] = product(of_scores, keys[head].T)
            of_keys[head] += _over_nodes(queries[head, :, some], of_scores)
            of_values[head] += _over_nodes(of_outputs, weights)
        return of_queries, of_keys.mT, of_values.mT, None
