"""Draws tokens from logits."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from rollouts.engines.base import Sampling
from rollouts.errors import CoppiceError

BLOCK = 256
BELOW_ONE = 1 - 2**-50
"""Or rounding could pass the total, and draw a token of no probability."""


class Draws(NamedTuple):
    tokens: list[int]
    logprobs: list[float]
    top_ids: list[list[int]]
    top_logprobs: list[list[float]]


def draw(logits: Tensor, rows: list[int], uniforms: list[float], sampling: Sampling, top: int) -> Draws:
    """One token from each of `rows`, by the inverse CDF: a call's tokens then follow from its own seed alone.

    Logprobs are those of the distribution drawn from. A greedy choice reports them at temperature 1.
    """
    distinct, row = torch.tensor(rows, device=logits.device).unique(return_inverse=True)
    logits = logits[distinct] if len(distinct) < len(logits) else logits
    if sampling.temperature not in (0, 1):
        logits = logits / sampling.temperature
    logprobs = (_truncated(logits, sampling) if sampling.temperature else logits).log_softmax(-1)
    if sampling.temperature:
        # First a block and then a token of it, since a running sum over a whole vocabulary is slow.
        padding = -logits.shape[1] % BLOCK
        blocks = (pad(logprobs, (0, padding), value=-torch.inf) if padding else logprobs).exp()
        blocks = blocks.unflatten(1, (-1, BLOCK))
        shares = torch.tensor(uniforms, dtype=torch.float64, device=logits.device)[:, None]
        block, shares = _inverse_cdf(blocks.sum(-1)[row], shares)
        within, _ = _inverse_cdf(blocks[row, block], shares)
        tokens = (block * BLOCK + within).clamp(max=logits.shape[1] - 1)
    else:
        tokens = logprobs.argmax(-1)[row]
    drawn = logprobs[row, tokens]
    if not drawn.isfinite().all():
        raise CoppiceError(
            "The model's output is not finite. Its weights have diverged: lower the learning rate."
        )
    best = logprobs.topk(min(top, logits.shape[1]))
    return Draws(tokens.tolist(), drawn.tolist(), best.indices[row].tolist(), best.values[row].tolist())


def _inverse_cdf(weights: Tensor, shares: Tensor) -> tuple[Tensor, Tensor]:
    """The column in which each row's share of its total is passed, and how far into that column."""
    ends = pad(weights.cumsum(-1, dtype=torch.float64), (1, 0))
    targets = shares.clamp(max=BELOW_ONE) * ends[:, -1:]
    after = torch.searchsorted(ends, targets, right=True).clamp(1, weights.shape[1])
    start, end = ends.gather(1, after - 1), ends.gather(1, after)
    return after[:, 0] - 1, (targets - start) / (end - start)


def _truncated(logits: Tensor, sampling: Sampling) -> Tensor:
    if sampling.top_k and sampling.top_k < logits.shape[1]:
        logits = logits.masked_fill(logits < logits.topk(sampling.top_k).values[:, -1:], -torch.inf)
    if sampling.top_p < 1:
        ordered, order = logits.softmax(-1).sort(descending=True)
        beyond = ordered.cumsum(-1) - ordered >= sampling.top_p
        logits = logits.masked_fill(beyond.scatter(1, order, beyond), -torch.inf)
    return logits
