"""The states of convolutions and recurrent layers after some of a prefix cache's nodes.

One state can be as large as the keys and values of a thousand tokens, so few nodes have one: the last of each running
call, those at which calls have parted, and the ends of recent calls, from which a next turn goes on.
"""

from collections import OrderedDict
from collections.abc import Collection, Hashable, Sequence

from torch import Tensor

from rollouts.modeling.limits import SPARE_STATES


class StateCache:
    def __init__(self) -> None:
        self.wanted: Collection[int] = ()
        self.spent: set[int] = set()
        """Slots whose states only their one next token needs."""
        self._rows: OrderedDict[int, int] = OrderedDict()
        """By slot, the least recently used first."""
        self._free: list[int] = []
        self._superseded: list[int] = []
        self._size = 1  # The first row stays zero.
        self._most_calls = 0
        self._tables: dict[Hashable, Tensor] = {}

    def __contains__(self, slot: int) -> bool:
        return slot in self._rows

    def row_of(self, slot: int) -> int:
        self._rows.move_to_end(slot)
        return self._rows[slot]

    def assign(self, slot: int, replaced: int | None) -> int:
        if slot in self._rows:  # This pass may yet read it.
            self._superseded.append(self._rows.pop(slot))
            self.spent.discard(slot)
        if replaced in self.spent:
            self.spent.remove(replaced)
            row = self._rows.pop(replaced)
        elif self._free:
            row = self._free.pop()
        else:
            row, self._size = self._size, self._size + 1
        self._rows[slot] = row
        return row

    def table(self, layer: Hashable, shape: Sequence[int], like: Tensor) -> Tensor:
        table = self._tables.get(layer, like.new_zeros(0, *shape))
        if len(table) < self._size:
            self._tables[layer] = grown = like.new_zeros(self._size + SPARE_STATES, *shape)
            grown[: len(table)] = table
        return self._tables[layer]

    def settle(self, last_slots: Sequence[int]) -> None:
        """After a pass, which has left running calls at these slots."""
        self._free += self._superseded
        self._superseded, self.spent = [], set()
        for slot in last_slots:
            self._rows.move_to_end(slot)
        self._most_calls = max(self._most_calls, len(last_slots))
        while len(self._rows) > self._most_calls + max(SPARE_STATES, self._most_calls // 2):
            self._free.append(self._rows.popitem(last=False)[1])

    def drop(self, slot: int) -> None:
        if slot in self._rows:
            self._free.append(self._rows.pop(slot))
