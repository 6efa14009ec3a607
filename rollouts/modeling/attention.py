"""Attention over a prefix tree, in which each node sees its ancestors.

Nodes are computed as one flat row. They are cut into tiles of neighbours, and a tile attends only to the
union of its own ancestors, so the cost follows the tree and not its square. With a cache, ancestors may
come from earlier passes. That makes prefill, decoding and training one operation.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from rollouts.modeling import decode_attention, deep_attention
from rollouts.modeling.limits import TILE_LIMITS

MASK_ALIGNMENT = 16


class Path(NamedTuple):
    """The nodes from the root down, by slot. This pass computes `slots[fresh:]`."""

    slots: NDArray[np.int64]
    fresh: int


def leaves(paths: Sequence[Path]) -> list[NDArray[np.int64]]:
    """Of paths in depth-first order, the slots of those that the next one does not extend."""
    return [
        path.slots
        for path, following in zip(paths, [*paths[1:], None], strict=True)
        if not following or following.fresh < len(path.slots)
    ]


class KeyValueStore(Protocol):
    def update(self, layer: int, slots: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """Writes new nodes, and returns the keys and values of all slots."""


@dataclass(frozen=True)
class _Tile:
    slots: NDArray[np.int64]
    distance: NDArray[np.int32]
    """[nodes, slots]: how far up each slot is from each node; negative where it is no ancestor."""


class TreeAttention:
    """The tiles of one forward pass. Without a cache, a node's slot is its place in the row."""

    def __init__(
        self,
        paths: Sequence[Path],
        device: torch.device,
        cache: KeyValueStore | None = None,
        ahead: NDArray[np.int64] | None = None,
    ) -> None:
        """`ahead` says how many of the nodes after it each node also sees, as those of an image do in Gemma 3."""
        self._device, self._cache = device, cache
        self._written = self._tensor([path.slots[path.fresh :] for path in paths])
        decoding = _decoding(paths) if cache is not None and device.type == "cpu" else []
        self._decoded, self._decoding = len(decoding), decode_attention.DecodeAttention(decoding)
        paths, ahead = paths[self._decoded :], None if ahead is None else ahead[self._decoded :]
        self._tiles = [_tile(pieces) for pieces in _cut(paths, *TILE_LIMITS[device.type], ahead) if pieces]
        if ahead is not None and self._tiles:
            ends = np.cumsum([len(tile.distance) for tile in self._tiles])
            for tile, reach in zip(self._tiles, np.split(ahead, ends[:-1]), strict=True):
                tile.distance[(tile.distance < 0) & (tile.distance >= -reach[:, None])] = 0
        self._read = self._tensor([np.zeros(0, np.int64), *(tile.slots for tile in self._tiles)])
        self._masks: dict[tuple[int | None, int, torch.dtype], list[Tensor]] = {}
        self._stored: list[tuple[Tensor, Tensor, Tensor]] = []

    def attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float | None,
        window: int | None,
        cap: float | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """From [1, heads, nodes, width] to [1, nodes, heads, width], as transformers expects."""
        dtype = value.dtype  # Under autocast the rotary embedding leaves the other two in float32.
        keys, values = key[0].transpose(0, 1).to(dtype), value[0].transpose(0, 1)
        if self._cache is not None:
            # Gemma 4's later layers attend to an earlier one's keys, which are then stored once.
            if not (stored := next((each for each in self._stored if each[0] is key), None)):
                stored = key, *self._cache.update(len(self._stored), self._written, keys, values)
                self._stored.append(stored)
            _, keys, values = stored
        queries, rest = (
            query[0].to(dtype),
            (keys, values, scale or query.shape[-1] ** -0.5, window, cap, sinks),
        )
        parts = []
        if self._decoded:
            parts.append(self._decoding.attend(queries[:, : self._decoded].transpose(0, 1), *rest))
            queries = queries[:, self._decoded :]
        if self._tiles:
            parts.append(self._in_tiles(queries, *rest))
        return (torch.cat(parts) if len(parts) > 1 else parts[0])[None]

    def _in_tiles(
        self,
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        scale: float,
        window: int | None,
        cap: float | None,
        sinks: Tensor | None,
    ) -> Tensor:
        # Key heads serve as the batch, so query heads share their keys without a copy. Decoding has so few
        # nodes in a tile that it pays to stack those heads as further rows. On CUDA they must be stacked: with
        # broadcast keys and no gradient, the kernel gives a node alone in its last block the wrong row of the mask.
        key_heads = keys.shape[1]
        sharing = len(query) // key_heads
        stacked = sharing if self._cache is not None or query.is_cuda else 1
        queries = query.unflatten(0, (key_heads, -1, stacked)).transpose(2, 3).flatten(2, 3)
        masks = self._masks_for(window, stacked, values.dtype)

        def by_tile(stored: Tensor) -> Iterator[Tensor]:
            for part in stored.index_select(0, self._read).split([mask.shape[1] for mask in masks]):
                yield part.transpose(0, 1)[:, None]

        tiles = queries.split([len(mask) for mask in masks], dim=2), by_tile(keys), by_tile(values), masks
        attend: Callable[..., Tensor] = functools.partial(_fused, scale)
        if cap or sinks is not None:
            by_head = None if sinks is None else sinks.view(key_heads, -1, 1, stacked)
            attend = functools.partial(_spelled_out, scale, cap, by_head)
            if torch.is_grad_enabled():  # Or the backward pass would keep every score.
                attend = functools.partial(checkpoint, attend, use_reentrant=False)
        outputs = (attend(*tile) for tile in zip(*tiles, strict=True))
        by_node = [output.unflatten(2, (-1, stacked)).permute(2, 0, 1, 3, 4) for output in outputs]
        return torch.cat(by_node).flatten(1, 3)

    def _masks_for(self, window: int | None, stacked: int, dtype: torch.dtype) -> list[Tensor]:
        if (window, stacked, dtype) not in self._masks:
            seen = ((tile.distance >= 0) & (tile.distance < (window or np.inf)) for tile in self._tiles)
            masks = (torch.from_numpy(each).to(self._device).repeat_interleave(stacked, 0) for each in seen)
            self._masks[window, stacked, dtype] = [_additive(each, dtype) for each in masks]
        return self._masks[window, stacked, dtype]

    def _tensor(self, parts: list[NDArray[np.int64]]) -> Tensor:
        return torch.from_numpy(np.concatenate(parts)).to(self._device)


def _decoding(paths: Sequence[Path]) -> list[NDArray[np.int64]]:
    """The first paths, while they add one node each and are better off without tiles. bfloat16 has no such kernel."""
    single = [path.slots for path in takewhile(lambda path: path.fresh == len(path.slots) - 1, paths)]
    return single if single and not torch.is_autocast_enabled("cpu") and decode_attention.pays(single) else []


def _fused(scale: float, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor) -> Tensor:
    if deep_attention.pays(queries, keys):
        return deep_attention.attend(queries, keys, values, mask, scale)
    keys, values = (each.expand(-1, queries.shape[1], -1, -1) for each in (keys, values))
    return scaled_dot_product_attention(queries, keys, values, mask, scale=scale)


def _spelled_out(
    scale: float,
    cap: float | None,
    sinks: Tensor | None,
    queries: Tensor,
    keys: Tensor,
    values: Tensor,
    mask: Tensor,
) -> Tensor:
    """For what the fused kernels lack. A sink is a score of each head's that takes its share, and gives no value."""
    scores = (queries @ keys.mT).to(torch.promote_types(values.dtype, torch.float32)) * scale
    scores = (cap * torch.tanh(scores / cap) if cap else scores) + mask
    total = scores.logsumexp(-1)
    if sinks is not None:
        total = torch.logaddexp(total.unflatten(2, (-1, sinks.shape[-1])), sinks.to(total.dtype)).flatten(2)
    return (scores - total[..., None]).exp().to(values.dtype) @ values


def _additive(seen: Tensor, dtype: torch.dtype) -> Tensor:
    """torch would convert a boolean mask, and on CUDA pad its rows, in every layer, and keep each copy."""
    rows, width = seen.shape
    padded = torch.full((rows, width + -width % MASK_ALIGNMENT), -np.inf, dtype=dtype, device=seen.device)
    return padded[:, :width].masked_fill_(seen, 0)


def _cut(
    paths: Sequence[Path], max_paths: int, max_nodes: int, ahead: NDArray[np.int64] | None = None
) -> Iterator[list[Path]]:
    pieces: list[Path] = []
    nodes = done = seen = 0
    for slots, start in paths:
        while start < len(slots):
            # Deep tiles are larger, so that copies of ancestors stay a small multiple of the tree.
            limit = max(max_nodes, start // 4)
            # Further paths waste little while most of what the tile sees is a prefix that they share.
            new = start - _common_length(pieces[-1].slots, slots[:start]) if pieces else start
            if nodes >= limit or (len(pieces) >= max_paths and seen + new > start + start // 2):
                yield pieces
                pieces, nodes, seen, new = [], 0, 0, start
            end = min(len(slots), start + limit - nodes)
            if ahead is not None:  # Nodes that see each other stay in one piece.
                end += int(ahead[done + end - start - 1])
            pieces.append(Path(slots[:end], start))
            seen += new + end - start
            nodes, done, start = nodes + end - start, done + end - start, end
    yield pieces


def _common_length(first: NDArray[np.int64], second: NDArray[np.int64]) -> int:
    """Paths of a tree that have parted never meet again."""
    return int(np.count_nonzero(first[: len(second)] == second[: len(first)]))


def _tile(pieces: list[Path]) -> _Tile:
    slots = np.unique(np.concatenate([piece.slots for piece in pieces]))
    rows = []
    for path, start in pieces:
        depth = np.full(len(slots), len(path), dtype=np.int32)
        depth[np.searchsorted(slots, path)] = np.arange(len(path))
        rows.append(np.arange(start, len(path), dtype=np.int32)[:, None] - depth)
    return _Tile(slots, np.concatenate(rows))


def layer_window(config: Any, layer: int) -> int | None:
    kinds = getattr(config, "layer_types", None)
    return (
        getattr(config, "sliding_window", None) if not kinds or kinds[layer] == "sliding_attention" else None
    )


# cuDNN builds a plan for each new shape, and nearly every tile has one.
torch.backends.cuda.enable_cudnn_sdp(False)
