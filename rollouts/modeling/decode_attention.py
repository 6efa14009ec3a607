"""Attention for decoding on a CPU, which reads keys and values where they lie in the cache.

A tile would copy them first, and score its few nodes against each other's ancestors as well.
"""

import warnings
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import embedding_bag, pad

TILE_COST, TILE_OVERHEAD = 5, 16
"""A slot in a tile costs as much as this many read in place, and each node adds as much as this many slots."""

warnings.filterwarnings("ignore", "Sparse CSR tensor support is in beta")


def pays(paths: Sequence[NDArray[np.int64]]) -> bool:
    """Not below a long prefix that many nodes share: each reads it for itself here, and a tile reads it once."""
    distinct = int(np.count_nonzero(np.bincount(np.concatenate(paths))))
    return len(paths) * max(map(len, paths)) < TILE_COST * (distinct + TILE_OVERHEAD * len(paths))


class _Pattern(NamedTuple):
    pairs: Tensor
    """Sparse [nodes x heads, slots x key heads]: what each query sees."""
    seen: Tensor | None
    """Where those go in rows of equal length, unless they are of equal length already."""
    longest: int


class DecodeAttention:
    """Of the last node of each path."""

    def __init__(self, paths: Sequence[NDArray[np.int64]]) -> None:
        self._paths = paths
        self._patterns: dict[tuple[int | None, int, int], _Pattern] = {}

    def attend(
        self,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        scale: float,
        window: int | None,
        cap: float | None,
        sinks: Tensor | None,
    ) -> Tensor:
        """[nodes, heads, width], from queries of that shape and a cache of [slots, key heads, width]."""
        if (shape := (window, queries.shape[1], keys.shape[1])) not in self._patterns:
            self._patterns[shape] = self._pattern(window, queries.shape[1], keys)
        pairs, seen, longest = self._patterns[shape]
        scores = torch.sparse.sampled_addmm(
            pairs, queries.flatten(0, 1), keys.flatten(0, 1).T, beta=0, alpha=scale
        ).values()
        scores = cap * torch.tanh(scores / cap) if cap else scores
        if seen is not None:
            scores = scores.new_full([len(pairs) * longest], -np.inf).index_copy_(0, seen, scores)
        scores = scores.view(len(queries), -1, longest)
        if sinks is not None:
            scores = pad(scores, (0, 1))
            scores[..., -1] = sinks
        weights = scores.softmax(-1)[..., :longest].flatten()
        outputs = embedding_bag(
            pairs.col_indices(),
            values.flatten(0, 1),
            pairs.crow_indices(),
            mode="sum",
            per_sample_weights=weights if seen is None else weights.index_select(0, seen),
            include_last_offset=True,
        )
        return outputs.unflatten(0, queries.shape[:2])

    def _pattern(self, window: int | None, heads: int, keys: Tensor) -> _Pattern:
        slots, key_heads = keys.shape[:2]
        key_head = np.arange(heads)[:, None] // (heads // key_heads)
        visible = [np.sort(path[-window:] if window else path) for path in self._paths]
        columns = np.concatenate([(each * key_heads + key_head).ravel() for each in visible])
        lengths = np.repeat([len(each) for each in visible], heads)
        pairs = torch.sparse_csr_tensor(
            torch.from_numpy(np.append(0, lengths.cumsum())),
            torch.from_numpy(columns),
            keys.new_zeros(len(columns)),
            (len(lengths), slots * key_heads),
            check_invariants=False,
        )
        longest = int(lengths.max())
        if lengths.min() == longest:
            return _Pattern(pairs, None, longest)
        return _Pattern(
            pairs, torch.from_numpy(np.flatnonzero(np.arange(longest) < lengths[:, None])), longest
        )
