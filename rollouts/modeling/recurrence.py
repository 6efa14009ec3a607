"""Short convolutions and the gated delta rule over a prefix tree.

The tree is cut into segments that do not branch. Each starts from the state at the end of its parent, and autograd
sums the children's gradients there. Segments at the same level go through as one batch.
"""

import functools
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rollouts.modeling.attention import Path
from rollouts.modeling.carry import Carry

EMPTY = 0
"""The row of the state before the first token, or at the end of the trunk."""
CHUNK = 64
SHORT = 16
"""Segments up to this length share a batch. Longer ones share it with those of up to twice their length."""


class StateStore(Protocol):
    """The states after some nodes of earlier passes, in numbered rows."""

    wanted: Collection[int]
    """The slots after which this pass must leave one."""

    def row_of(self, slot: int) -> int: ...

    def assign(self, slot: int, replaced: int | None) -> int:
        """A row for the state after `slot`. It may be that of the slot `replaced`, which is read only before."""

    def table(self, layer: Hashable, shape: Sequence[int], like: Tensor) -> Tensor:
        """All rows of one layer, to be changed in place."""


@dataclass
class _Segment:
    start: int
    length: int
    level: int
    entry: int
    """The row of the state that it starts from."""
    row: int = EMPTY


@dataclass
class _Batch:
    segments: list[_Segment]
    nodes: Tensor
    """[segments, longest]. The place after the last node pads them."""
    entries: Tensor
    rows: Tensor


class TreeRecurrence:
    def __init__(
        self, paths: Sequence[Path], device: torch.device, carry: Carry, store: StateStore | None = None
    ) -> None:
        """Without a store, paths that begin below the root all begin at the end of the carry's trunks."""
        self._device, self._carry, self._store = device, carry, store
        slots: list[int] = []
        places: dict[int, int] = {}
        parents: dict[int, int] = {}  # For a path's first node: its parent's place, if that is in this pass.
        stored: dict[int, int] = {}  # Or else its parent's slot.
        cuts = {0}
        for path, fresh in (each for each in paths if each.fresh < len(each.slots)):  # A repeat adds no node.
            if fresh and (parent := int(path[fresh - 1])) in places:
                parents[len(slots)] = places[parent]
                cuts.add(places[parent] + 1)
            elif fresh:
                stored[len(slots)] = parent
            parents.setdefault(len(slots), -1)
            places.update(
                zip(path[fresh:].tolist(), range(len(slots), len(slots) + len(path) - fresh), strict=True)
            )
            slots += path[fresh:].tolist()
            cuts.add(len(slots))
        cuts.update(places[slot] + 1 for slot in (store.wanted if store else ()) if slot in places)
        self._parents = np.arange(-1, len(slots) - 1)
        self._parents[list(parents)] = list(parents.values())
        self._stored = {start: store.row_of(slot) if store else EMPTY for start, slot in stored.items()}
        ending_at: dict[int, _Segment] = {}
        for start, end in pairwise(sorted(cuts)):
            above = ending_at.get(int(self._parents[start]))
            level, entry = (above.level + 1, above.row) if above else (0, self._stored.get(start, EMPTY))
            row = (
                store.assign(slots[end - 1], stored.get(start) if end - start == 1 else None)
                if store
                else end
            )
            ending_at[end - 1] = _Segment(start, end - start, level, entry, row)
        self._segments = ending_at
        self._windows: dict[int, Tensor] = {}

    def convolve(self, layer: Hashable, inputs: Tensor, weights: Tensor) -> Tensor:
        """Depthwise, over each node and its nearest ancestors. [nodes, channels] by [size, channels]."""
        size, channels = weights.shape
        if size not in self._windows:
            self._windows[size] = self._tensor(self._ancestors(size))
        windows, earlier = self._windows[size], [inputs.new_zeros(1, channels)]
        if self._store:
            table = self._store.table(layer, (size - 1, channels), inputs)
            earlier.append(table[self._entering].flatten(0, 1))
        else:
            earlier += [self._carry.state(layer, inputs.new_zeros(size - 1, channels))] * len(self._stored)
        source = torch.cat([*earlier, inputs])
        if self._carry.is_trunk:
            self._carry.leave(layer, source[windows[1:, -1]])
        if self._store:
            table[self._leaving[1]] = source[windows[1:, self._leaving[0]].T]
        outputs = inputs * weights[-1]
        for window, weight in zip(windows[:-1], weights, strict=False):
            outputs = torch.addcmul(outputs, source.index_select(0, window), weight)
        return outputs

    def delta_rule(self, layer: Hashable, chunked: Callable[..., Any], inputs: list[Tensor]) -> Tensor:
        """`inputs` are each node's query, key, value, log decay and rate. `chunked` is transformers' own function."""
        key, value = inputs[1:3]
        empty = value.new_zeros(value.shape[1], key.shape[2], value.shape[2], dtype=torch.float32)
        table = self._store.table(layer, empty.shape, empty) if self._store else None
        # Padding has no decay and a rate of 0, so it leaves the state as it is.
        padded = [torch.cat([each, each.new_zeros(1, *each.shape[1:])]) for each in inputs]
        batches, order = self._batches
        parts = [
            each.index_select(0, self._gathered).split([batch.nodes.numel() for batch in batches])
            for each in padded
        ]
        states, outputs = {EMPTY: self._carry.state(layer, empty)}, []
        for batch, *rows in zip(batches, *parts, strict=True):
            rows = [each.unflatten(0, batch.nodes.shape) for each in rows]
            longest = batch.nodes.shape[1]
            if table is None:
                state = torch.stack([states[segment.entry] for segment in batch.segments])
            else:
                state = table.index_select(0, batch.entries)
            if table is not None and longest == 1:
                output = _step(state, *(each[:, 0].float() for each in rows))[:, None].to(value.dtype)
            else:
                options = {
                    "initial_state": state,
                    "output_final_state": True,
                    "use_qk_l2norm_in_kernel": True,
                }
                chunk = -(-longest // -(-longest // CHUNK))  # Equal chunks, with the least padding.
                output, state = chunked(*rows[:3], g=rows[3], beta=rows[4], chunk_size=chunk, **options)
            if table is None:
                states.update(zip((segment.row for segment in batch.segments), state.unbind(), strict=True))
            else:
                table.index_copy_(0, batch.rows, state)
            outputs.append(output.flatten(0, 1))
        if self._carry.is_trunk:
            self._carry.leave(layer, states[len(self._parents)])
        return torch.cat(outputs).index_select(0, order)

    @functools.cached_property
    def _batches(self) -> tuple[list[_Batch], Tensor]:
        """In an order in which parents come first, and the place of each node among their outputs."""
        alike: dict[tuple[int, bool, int], list[_Segment]] = defaultdict(list)
        for each in self._segments.values():
            # Single steps come last in their level, since they overwrite the states that they start from.
            is_step = self._store is not None and each.length == 1
            alike[each.level, is_step, (max(each.length, SHORT) - 1).bit_length()].append(each)
        batches, padding = [], len(self._parents)
        for _, segments in sorted(alike.items()):
            starts, lengths, entries, rows = np.array(
                [[each.start, each.length, each.entry, each.row] for each in segments]
            ).T
            steps = np.arange(lengths.max())
            nodes = np.where(steps < lengths[:, None], starts[:, None] + steps, padding)
            batches.append(_Batch(segments, *map(self._tensor, (nodes, entries, rows))))
        self._gathered = torch.cat([batch.nodes.flatten() for batch in batches])
        return batches, self._gathered.argsort(stable=True)[:padding]

    @functools.cached_property
    def _entering(self) -> Tensor:
        return self._tensor(list(self._stored.values()))

    @functools.cached_property
    def _leaving(self) -> Tensor:
        """The last node of each segment, and its row."""
        return self._tensor([list(self._segments), [each.row for each in self._segments.values()]])

    def _ancestors(self, size: int) -> NDArray[np.int64]:
        """[size, nodes], ending with the nodes themselves, as places in: a zero, the stored inputs, the nodes."""
        first = 1 + len(self._stored) * (size - 1)
        above = np.concatenate(
            [[0], np.arange(first - 1), np.where(self._parents < 0, 0, self._parents + first)]
        )
        above[first + np.array(list(self._stored), dtype=np.int64)] = (size - 1) * np.arange(
            1, len(self._stored) + 1
        )
        windows = [first + np.arange(len(self._parents))]
        for _ in range(size - 1):
            windows.insert(0, above[windows[0]])
        return np.stack(windows)

    def _tensor(self, values: Any) -> Tensor:
        return torch.as_tensor(np.asarray(values, dtype=np.int64), device=self._device)


def _step(
    state: Tensor, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, rate: Tensor
) -> Tensor:
    """One token of the gated delta rule, in place on `state`: [rows, heads, key width, value width]."""
    both = torch.stack([query, key], 2)
    both = both * both.square().sum(-1, keepdim=True).add_(1e-6).rsqrt_()
    both = both.repeat_interleave(value.shape[1] // key.shape[1], 1)
    (query, key), decay = both.unbind(2), log_decay.exp()[..., None]
    recalled, predicted = ((both @ state) * decay[..., None]).unbind(
        2
    )  # One reading of the state serves both.
    correction = (value - predicted) * rate[..., None]
    state.mul_(decay[..., None]).addcmul_(key[..., None], correction[:, :, None])
    return (recalled + (query * key).sum(-1, keepdim=True) * correction) * query.shape[-1] ** -0.5
