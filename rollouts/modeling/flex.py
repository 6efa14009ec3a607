"""Attention over a whole tree as one block-sparse GPU kernel, through torch's FlexAttention."""

import functools
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from rollouts.modeling.attention import Path, TreeAttention

BLOCK = 128
MIN_NODES = 1024
"""A smaller tree is a single tile, which needs no compiler."""
logger = logging.getLogger(__name__)


class FlexTree:
    """Like `TreeAttention` without a cache. Nodes are in depth-first order, so a node's descendants follow it."""

    def __init__(self, paths: Sequence[Path], device: torch.device) -> None:
        depth = np.concatenate([np.arange(path.fresh, len(path.slots)) for path in paths])
        self._nodes, self._device = len(depth), device
        self._depth = np.pad(depth, (0, -len(depth) % BLOCK))  # A kernel reads whole blocks.
        self._last = np.zeros_like(self._depth)
        """Each node's last descendant."""
        for slots, _ in paths:
            self._last[slots] = np.maximum(self._last[slots], slots[-1])
        self._masks: dict[int | None, BlockMask] = {}

    def attend(
        self, query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None
    ) -> Tensor:
        """From [1, heads, nodes, width] to [1, nodes, heads, width]."""
        if window not in self._masks:
            self._masks[window] = self.block_mask(window)
        query, key = query.to(value.dtype), key.to(value.dtype)
        mask = self._masks[window]
        output: Tensor = _compiled()(query, key, value, block_mask=mask, scale=scale, enable_gqa=True)
        return output.transpose(1, 2)

    def block_mask(self, window: int | None) -> BlockMask:
        last, depth, reach = map(self._tensor, (self._last, self._depth, np.array(window or self._nodes)))

        def sees(batch: Tensor, head: Tensor, node: Tensor, other: Tensor) -> Tensor:
            return (other <= node) & (node <= last[other]) & (depth[node] - depth[other] < reach)

        lasts, starts = self._last.reshape(-1, BLOCK), np.arange(0, len(self._last), BLOCK)
        rows = starts[:, None]
        some = (starts <= rows) & (lasts.max(1) >= rows)
        whole = (starts < rows) & (lasts.min(1) >= rows + BLOCK - 1) & (window is None)
        return BlockMask.from_kv_blocks(
            *self._listed(some & ~whole), *self._listed(whole), BLOCK, sees, (self._nodes, self._nodes)
        )

    def _listed(self, blocks: NDArray[np.bool_]) -> tuple[Tensor, Tensor]:
        """For each row of blocks, how many are set, and their places first."""
        places = np.argsort(~blocks, kind="stable")
        return self._tensor(blocks.sum(1))[None, None], self._tensor(places)[None, None]

    def _tensor(self, values: NDArray[Any]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, device=self._device)


@functools.cache
def _compiled() -> Any:
    # Policy, reference and teacher, each with and without gradients, pass the default of 8.
    torch._dynamo.config.recompile_limit = 64
    return torch.compile(flex_attention, dynamic=True, fullgraph=True)


@functools.cache
def flex_works(heads: int, key_heads: int, width: int, device: torch.device) -> bool:
    """Compiles both directions for this shape, which needs Triton and a C compiler, and compares them with tiles."""
    trunk = np.arange(MIN_NODES)
    paths = [Path(trunk, 0), Path(np.concatenate([trunk[:300], MIN_NODES + np.arange(333)]), 300)]
    noise = torch.Generator().manual_seed(0)
    *inputs, direction = (
        torch.randn(1, MIN_NODES + 333, count, width, generator=noise).to(device, torch.bfloat16)
        for count in (heads, key_heads, key_heads, heads)
    )

    @torch.enable_grad()
    def results(tree: FlexTree | TreeAttention) -> list[Tensor]:
        query, key, value = leaves = [each.transpose(1, 2).requires_grad_() for each in inputs]
        output = tree.attend(query, key, value, width**-0.5, None)
        return [output, *torch.autograd.grad(output, leaves, direction)]

    try:
        pairs = zip(results(FlexTree(paths, device)), results(TreeAttention(paths, device)), strict=True)
        if not all((found - expected).norm() < 0.03 * expected.norm() for found, expected in pairs):
            raise ValueError("its results are wrong")
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        logger.warning("FlexAttention does not work here, so attention is slower: %s", error)
        return False
    return True
