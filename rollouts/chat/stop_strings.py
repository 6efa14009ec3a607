"""Stop strings (stop sequences): text at which the caller wants a reply to end."""

import re
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace

from rollouts.chat.format import ChatFormat
from rollouts.chat.tool_calls import Tools
from rollouts.types import Call, Reply

MAX_STOP_STRINGS = 64
MAX_STOP_CHARACTERS = 256
_MARGIN_TOKENS = 4
"""Decoding from the middle of a reply may garble a character, or drop a space, at the start."""


def checked_stop_strings(stop: object) -> tuple[str, ...]:
    """From a string or a list of them. An empty one would end every reply at once, and is left out."""
    strings = [stop] if isinstance(stop, str) else stop
    if not isinstance(strings, Sequence) or not all(isinstance(each, str) for each in strings):
        raise ValueError("This must be a string or an array of strings.")
    if len(strings) > MAX_STOP_STRINGS or any(len(each) > MAX_STOP_CHARACTERS for each in strings):
        raise ValueError(
            f"Give at most {MAX_STOP_STRINGS} stop strings, of at most {MAX_STOP_CHARACTERS} characters each."
        )
    return tuple(filter(None, strings))


class StopStrings:
    """Those of one call. They apply to its answer: reasoning may well mention them."""

    def __init__(self, strings: Sequence[str], chat: ChatFormat, prompt_ids: list[int]) -> None:
        self._chat, self._prompt_ids = chat, prompt_ids
        self._pattern = re.compile("|".join(map(re.escape, strings)))
        # A token is a byte at least.
        self._tail_tokens = max(len(each.encode(errors="replace")) for each in strings) + _MARGIN_TOKENS

    def reached(self, output_ids: list[int]) -> bool:
        """For an engine to ask after each token, so it reads only the end unless it finds one there."""
        tail = self._chat.decode(output_ids[-self._tail_tokens :])
        return bool(self._pattern.search(tail) and self._find(output_ids))

    def cut(self, call: Call, tools: Tools) -> tuple[Call, Reply, str] | None:
        """The call up to the token that completes a stop string, the reply up to that string, and the string.

        An engine may have gone further before it was stopped. None if the reply has no stop string.
        """
        ids = self._chat.reply_ids(call)
        if not self._find(ids):
            return None
        end = bisect_left(range(len(ids)), True, key=lambda count: bool(self._find(ids[:count])))
        found = self._find(ids[:end])
        assert found
        per_token = ("output_ids", "logprobs", "versions", "top_ids", "top_logprobs")
        call = replace(call, finish_reason="stop", **{name: getattr(call, name)[:end] for name in per_token})
        return call, self._chat.parse(call, tools, unsaid=len(found.string) - found.start()), found[0]

    def _find(self, ids: list[int]) -> re.Match[str] | None:
        return self._pattern.search(self._chat.answer_so_far(self._prompt_ids, ids))
