"""Prompts as a model sees them, and how long they are."""

import time
from collections.abc import Sequence
from typing import Any

import numpy as np

from rollouts.chat.format import ChatFormat
from rollouts.errors import CoppiceError
from rollouts.image_tokens import image_spans
from rollouts.images.references import hashes_in, images_in, resolved
from rollouts.prompts.tasks import Tasks
from rollouts.prompts.templates import offered_tools

BARS = 32
LISTED = 20
SHOWN_CHARACTERS = 20_000
MEASURING_SECONDS = 60


class Ruler:
    def __init__(self, chat: ChatFormat, context_length: int, max_tokens: int) -> None:
        self._chat, self._context_length, self._max_tokens = chat, context_length, max_tokens

    async def measure(self, tasks: Tasks, tools: Sequence[dict[str, Any]] | None) -> dict[str, Any]:
        """Goes through the rows in a random order, so that what it has when its time is up is a fair sample.

        With `tools` None, each row's own are offered.
        """
        lengths: dict[int, int] = {}
        failures: dict[int, str] = {}
        deadline = time.monotonic() + MEASURING_SECONDS
        for draw in range(len(tasks)):
            index = tasks.index_of(draw, seed=0, shuffle=True)
            try:
                lengths[index] = len(await self._ids(tasks, index, tools))
            except CoppiceError as error:
                failures[index] = str(error)[:500]
            if time.monotonic() > deadline:
                break
        by_length = sorted(lengths, key=lambda index: (lengths[index], index))
        counts = np.array([lengths[index] for index in by_length], int)
        shown = {}
        if lengths:
            shown = {"first": min(lengths), "median": by_length[len(counts) // 2], "longest": by_length[-1]}
        too_long = [index for index in by_length if lengths[index] >= self._context_length]
        return {
            "rows": len(tasks),
            "measured": len(lengths) + len(failures),
            "tokens": _summary(counts) if lengths else None,
            "histogram": _histogram(counts) if lengths else [],
            "too_long": len(too_long),
            "too_long_rows": sorted(too_long)[:LISTED],
            "cramped": int((counts + self._max_tokens > self._context_length).sum()) - len(too_long),
            "failed": len(failures),
            "failures": [{"task": index, "error": failures[index]} for index in sorted(failures)[:LISTED]],
            "examples": [
                {
                    "which": which,
                    "task": index,
                    "tokens": lengths[index],
                    "text": self._text(await self._ids(tasks, index, tools)),
                    "images": hashes_in(tasks[index].messages),
                }
                for which, index in shown.items()
            ],
        }

    async def _ids(self, tasks: Tasks, index: int, tools: Sequence[dict[str, Any]] | None) -> list[int]:
        task = tasks[index]
        if not task.messages:
            raise CoppiceError("The environment has no prompt, since its provider writes one as it plays.")
        messages = await resolved(task.messages, tasks.images)
        for image in images_in(messages):
            await self._chat.images.prepare(image)
        return self._chat.render(messages, offered_tools(task.row) if tools is None else list(tools))

    def _text(self, ids: list[int]) -> str:
        """A run of an image's tokens is written once, with its length."""
        text, end, half = "", 0, SHOWN_CHARACTERS // 2
        for span in image_spans(ids):
            text += f"{self._chat.decode(ids[end : span.start + 1])}[{span.length} tokens]"
            end = span.start + span.length
        text += self._chat.decode(ids[end:])
        if len(text) <= SHOWN_CHARACTERS:
            return text
        return f"{text[:half]}\n[{len(text) - 2 * half:,} characters are not shown]\n{text[-half:]}"


def _summary(counts: Any) -> dict[str, int]:
    """Each is the length of an actual row."""
    values = np.percentile(counts, [0, 50, 95, 100], method="higher").tolist()
    return dict(zip(("min", "median", "p95", "max"), values, strict=True))


def _histogram(counts: Any) -> list[dict[str, int]]:
    """Bars of one whole width, from the shortest to the longest."""
    low = int(counts.min())
    width = (int(counts.max()) - low) // BARS + 1
    return [
        {"from": low + at * width, "to": low + (at + 1) * width - 1, "rows": rows}
        for at, rows in enumerate(np.bincount((counts - low) // width).tolist())
    ]
