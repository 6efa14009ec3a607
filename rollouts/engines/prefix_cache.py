"""A key-value cache shaped as a prefix tree, with one slot for each node."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rollouts.engines.state_cache import StateCache
from rollouts.modeling.limits import INITIAL_SLOTS

ROOT = -1
EVICTED_SHARE = 1 / 8


class PrefixCache:
    """Calls that begin alike share slots. A finished call's stay for later turns until room is needed."""

    def __init__(self, max_slots: int) -> None:
        self._max_slots = max_slots
        self._children: dict[tuple[int, int], int] = {}
        self._edges: dict[int, tuple[int, int]] = {}
        self._users = np.zeros(0, dtype=np.int64)
        self._last_used = np.zeros(0, dtype=np.int64)
        self._free: list[int] = []
        self._clock = 0
        self._layers: list[tuple[Tensor, Tensor]] = []
        self.states = StateCache()
        self.in_use = 0
        self.is_cramped = False
        """It has dropped the history of a rollout that was only waiting for its tools, and so will grow next."""
        self.has_overflowed = False
        """It has dropped nodes of this version because it could grow no further."""

    def missing(self, tokens: list[int]) -> int:
        slot = ROOT
        for at, token in enumerate(tokens):
            if (child := self._children.get((slot, token))) is None:
                return len(tokens) - at
            slot = child
        return 0

    def take(self, parent: int, token: int) -> tuple[int, bool]:
        """The slot of `token` after `parent`, and whether it has yet to be computed."""
        slot = self._children.get((parent, token))
        is_new = slot is None
        if slot is None:
            if not self._free:
                self._make_room()
            slot = self._children[parent, token] = self._free.pop()
            self._edges[slot] = (parent, token)
        self.in_use += not self._users[slot]
        self._users[slot] += 1
        return slot, is_new

    def release(self, path: NDArray[np.int64]) -> None:
        self._clock += 1
        self._users[path] -= 1
        self._last_used[path] = self._clock
        self.in_use -= int((self._users[path] == 0).sum())

    def forget(self) -> None:
        """Keeps new calls from all that is cached. Running calls keep their paths."""
        self._children.clear()
        self.has_overflowed = False
        self._evict(self._idle())

    def update(self, layer: int, slots: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        if layer == len(self._layers):
            self._layers.append((keys[:0], values[:0]))
        stored = self._layers[layer]
        if len(stored[0]) < len(self._users):
            stored = self._layers[layer] = (self._grown(stored[0]), self._grown(stored[1]))
        return stored[0].index_copy_(0, slots, keys), stored[1].index_copy_(0, slots, values)

    def _grown(self, stored: Tensor) -> Tensor:
        grown = torch.empty(len(self._users), *stored.shape[1:], dtype=stored.dtype, device=stored.device)
        grown[: len(stored)] = stored
        return grown

    def _make_room(self) -> None:
        size, idle = len(self._users), self._idle()
        is_slack = len(idle) > size // 2 and not self.is_cramped
        if is_slack or (len(idle) and size >= self._max_slots):
            self.has_overflowed |= not is_slack
            # A parent is released with or after its children, so the oldest leave no orphan.
            ages = self._last_used[idle]
            self._evict(idle[ages <= np.quantile(ages, 1 / 2 if is_slack else EVICTED_SHARE)])
            return
        self.is_cramped = False
        added = max(INITIAL_SLOTS, size // 2)
        added = min(added, self._max_slots - size) if size < self._max_slots else added
        self._users, self._last_used = np.pad(self._users, (0, added)), np.pad(self._last_used, (0, added))
        self._free.extend(reversed(range(size, size + added)))

    def _idle(self) -> NDArray[np.int64]:
        filled = np.fromiter(self._edges, dtype=np.int64, count=len(self._edges))
        return filled[self._users[filled] == 0]

    def _evict(self, slots: NDArray[np.int64]) -> None:
        for slot in sorted(slots.tolist(), reverse=True):
            edge = self._edges.pop(slot)
            if self._children.get(edge) == slot:
                del self._children[edge]
            self._free.append(slot)
            self.states.drop(slot)
