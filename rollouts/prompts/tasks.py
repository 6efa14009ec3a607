"""A dataset's rows as tasks, and the order in which a run meets them."""

import functools
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from rollouts.chat.format import ChatFormat
from rollouts.environment import EnvironmentSpec
from rollouts.errors import CoppiceError
from rollouts.prompts.templates import opening_messages
from rollouts.types import Row, Task


class Tasks:
    def __init__(self, name: str, rows: Sequence[Row], spec: EnvironmentSpec) -> None:
        self.name, self.rows, self._spec = name, rows, spec
        self._columns = dict.fromkeys(column for row in rows for column in row)
        self._hidden = set(spec.hidden_columns)
        self._respellings = spec.respellings(self.columns)
        for _ in range(2):  # A hidden name hides its column, which hides its other names.
            for names in self._respellings.items():
                self._hidden.update(names if self._hidden.intersection(names) else ())
        self._by_roles: dict[tuple[str, ...], int] = {}

    @property
    def columns(self) -> list[str]:
        return list(self._columns)

    def whole_row(self, index: int) -> Row:
        """With None for the columns that only other rows have, as templates and rewards see it."""
        return self._respelled({**self._columns, **self.rows[index]})

    def _respelled(self, row: Row) -> Row:
        return row | {name: row[column] for name, column in self._respellings.items() if column in row}

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Task:
        row = self._respelled(self.rows[index])
        try:
            messages = opening_messages(
                self._spec.prompt, self.whole_row(index), from_columns=self._spec.provider.needs_prompt
            )
        except CoppiceError as error:
            raise CoppiceError(f"Task {index} of dataset '{self.name}' has no prompt: {error}.") from None
        visible = {column: value for column, value in row.items() if column not in self._hidden}
        return Task(
            index, visible, messages, {column: row[column] for column in row if column not in visible}
        )

    def check(self) -> None:
        """Renders every prompt, so that a bad row fails the run at its start and not hours into it."""
        self._by_roles = {
            tuple(each["role"] for each in self[index].messages): index for index in range(len(self))
        }

    def check_against(self, chat: ChatFormat) -> None:
        """After `check`: tries the chat template on each order of roles, which is what templates refuse."""
        for index in (index for roles, index in self._by_roles.items() if "user" in roles):
            try:
                chat.render(self[index].messages, [])
            except CoppiceError as error:
                raise CoppiceError(
                    f"Task {index} of dataset '{self.name}' cannot be played. {error}"
                ) from None

    def index_of(self, draw: int, *, seed: int, shuffle: bool) -> int:
        """The task at a place in the endless order, which holds each task once in each epoch."""
        epoch, place = divmod(draw, len(self))
        return int(_permutation(len(self), seed, epoch)[place]) if shuffle else place

    def subset(self, count: int | None) -> list[int]:
        """A random choice, since files are often sorted by label. It is the same for every run."""
        return sorted(_permutation(len(self), 0, 0)[:count].tolist())


@functools.lru_cache(maxsize=4)
def _permutation(count: int, seed: int, epoch: int) -> NDArray[np.int64]:
    return np.random.default_rng([seed, epoch]).permutation(count)
