"""A dataset's rows as tasks, and the order in which a run meets them."""

import functools
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from rollouts.chat.format import ChatFormat
from rollouts.chat.visibility import (
    check_not_templated,
    check_shown,
    may_be_templated,
    question_end,
    reply_marker,
)
from rollouts.environment import EnvironmentSpec
from rollouts.errors import CoppiceError
from rollouts.images.content import text_messages
from rollouts.images.marks import is_image
from rollouts.images.recognising import is_reference
from rollouts.images.references import ImageSource, hashes_in, references_in, resolved, with_urls
from rollouts.prompts.columns import cell, without
from rollouts.prompts.templates import opening_messages
from rollouts.types import Row, Task


class Tasks:
    def __init__(
        self, name: str, rows: Sequence[Row], spec: EnvironmentSpec, images: ImageSource | None = None
    ) -> None:
        self.name, self.rows, self.spec, self.images = name, rows, spec, images
        self._columns = dict.fromkeys(column for row in rows for column in row)
        self._hidden = set(spec.hidden_columns)
        self._respellings = spec.respellings(self.columns)
        for _ in range(2):  # A hidden name hides its column, which hides its other names.
            for names in self._respellings.items():
                self._hidden.update(names if self._hidden.intersection(names) else ())
        self._by_roles: dict[tuple[str, ...], int] = {}
        self._with_markup: set[int] = set()
        self.with_images: list[int] = []
        """After `check`: the tasks whose prompt has an image."""
        self._unshown: dict[str, int] = {}
        self._with_url: int | None = None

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

    async def load(self, index: int) -> Task:
        """As a provider gets it: its messages carry their images, and its row has them as `data:` URLs."""
        task = self[index]
        try:
            parts: list[Any] = await resolved([task.messages, task.row, task.hidden], self.images)
        except CoppiceError as error:
            raise CoppiceError(f"Task {index} of dataset '{self.name}' cannot be played. {error}") from None
        return replace(task, messages=parts[0], row=with_urls(parts[1]), hidden=with_urls(parts[2]))

    def __getitem__(self, index: int) -> Task:
        """Stored images are only named in it."""
        row = self._respelled(self.rows[index])
        try:
            messages = opening_messages(
                self.spec.prompt, self.whole_row(index), from_columns=self.spec.provider.needs_prompt
            )
        except CoppiceError as error:
            raise CoppiceError(f"Task {index} of dataset '{self.name}' has no prompt: {error}.") from None
        visible = {column: value for column, value in row.items() if column not in self._hidden}
        visible = functools.reduce(without, sorted(self._hidden - self._columns.keys()), visible)
        hidden = {
            name: each for name, each in row.items() if name not in visible or visible[name] is not each
        }
        return Task(index, visible, messages, hidden)

    def check(self) -> None:
        """Renders every prompt, so that a bad row fails the run at its start and not hours into it."""
        for name in (*self.spec.answer_columns(), *self.spec.hidden_columns):
            is_nested = "." in name and name not in self._columns and name not in self._respellings
            if is_nested and all(cell(row, name) is None for row in self.rows):
                raise CoppiceError(f"No row of dataset '{self.name}' has a value at '{name}'.")
        self.with_images.clear()
        for index in range(len(self)):
            self._note_images(task := self[index])
            messages = text_messages(task.messages)
            if self._with_url is None and any("data:image/" in str(each.get("content")) for each in messages):
                self._with_url = index
            self._by_roles[tuple(each["role"] for each in messages)] = index
            if any(may_be_templated(each) for each in messages):
                self._with_markup.add(index)
        if self.spec.prompt and self.spec.prompt.images and not self.with_images:
            raise CoppiceError(
                f"No row of dataset '{self.name}' has an image in the columns of prompt.images."
            )

    def _note_images(self, task: Task) -> None:
        if shown := hashes_in(task.messages):
            self.with_images.append(task.index)
        # Any other provider is given the row, and may show them.
        if self.spec.provider.kind == "single_turn":
            for column, value in task.row.items():
                for image in references_in(value, is_image):
                    if not shown or (is_reference(image) and image["sha256"] not in shown):
                        self._unshown.setdefault(column, task.index)

    def warnings(self) -> list[str]:
        """After `check`."""
        found = [
            f"Column '{column}' of dataset '{self.name}' holds images that the model is not shown, as in task "
            f"{index}. Name it in prompt.images, or in hidden_columns if it is only for rewards."
            for column, index in self._unshown.items()
        ]
        if self._with_url is not None:
            found.append(
                f"The prompt of task {self._with_url} of dataset '{self.name}' has an image's data: URL as text. "
                "To show the image instead, name its column in prompt.images."
            )
        if self.spec.prompt and self.spec.prompt.images and (lacking := len(self) - len(self.with_images)):
            found.append(f"{lacking:,} of the {len(self):,} tasks of dataset '{self.name}' have no image.")
        for name in dict.fromkeys(self.spec.answer_columns()):
            if isinstance(value := cell(self.whole_row(0), name), dict) and value:
                parts = ", ".join(f"'{name}.{key}'" for key in list(value)[:10])
                found.append(
                    f"Column '{name}' of dataset '{self.name}' holds objects, so a reply is right only if it spells "
                    f"a whole one. To compare with a part, name it as the reward's column: {parts}."
                )
        return found

    def check_against(self, chat: ChatFormat) -> None:
        """After `check`: tries the chat template on each order of roles, which decides what it refuses or drops."""
        if self.with_images and not chat.sees_images:
            raise CoppiceError(
                f"Task {self.with_images[0]} of dataset '{self.name}' has an image, and the model reads only text. "
                "Choose a vision-language model."
            )
        marker, end, examples = (
            reply_marker(chat),
            question_end(chat),
            {*self._by_roles.values(), *self.with_images[:1]},
        )
        for index in sorted(examples | self._with_markup):
            try:
                check_not_templated(marker, end, text_messages(messages := self[index].messages))
                if index in examples and any(each["role"] != "system" for each in messages):
                    check_shown(chat, messages, [])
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
