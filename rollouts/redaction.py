"""Keeps an environment's secrets out of what the model sees and of what is stored."""

import json
import re
from collections.abc import Mapping
from typing import Any, TypeVar

from rollouts.images.recognising import is_reference

T = TypeVar("T")
MIN_SECRET_LENGTH = 8
"""A shorter one would match ordinary text, so it is refused when it is saved."""
MIN_CUT_SECRET_LENGTH = 4
_AT_A_CUT = re.compile(r"(?=\n\[cut after \d+ characters\])")


def shortened(text: str, limit: int) -> str:
    """The way to cut text that is not redacted yet: `Redactor` looks for part of a secret before this mark."""
    return text if len(text) <= limit else f"{text[:limit]}\n[cut after {limit} characters]"


class Redactor:
    def __init__(self, secrets: Mapping[str, str]) -> None:
        self._names = {
            spelling: name
            for name, value in secrets.items()
            for spelling in _spellings(value)
            if len(spelling) >= MIN_SECRET_LENGTH
        }
        longest_first = sorted(self._names, key=len, reverse=True)
        self._pattern = re.compile("|".join(map(re.escape, longest_first))) if self._names else None

    def __call__(self, value: T) -> T:
        """Text or JSON values, with each secret replaced by its name. Without secrets, the very same object."""
        return self._walk(value, self._pattern) if self._pattern else value

    def _walk(self, value: Any, pattern: re.Pattern[str]) -> Any:
        if isinstance(value, str):
            *cut, rest = _AT_A_CUT.split(value)
            value = "".join([*map(self._without_cut_secret, cut), rest])
            return pattern.sub(lambda match: f"[secret {self._names[match[0]]}]", value)
        if isinstance(value, dict) and not is_reference(value):
            return {self._walk(key, pattern): self._walk(item, pattern) for key, item in value.items()}
        return [self._walk(item, pattern) for item in value] if isinstance(value, list) else value

    def _without_cut_secret(self, text: str) -> str:
        """Only at a cut, since a secret may begin with an ordinary word, as `postgres://...` does."""
        start, found = len(text), None
        for spelling, name in self._names.items():
            opening = spelling[:MIN_CUT_SECRET_LENGTH]
            at = text.find(opening, max(0, len(text) - len(spelling)))
            while at >= 0 and not spelling.startswith(text[at:]):
                at = text.find(opening, at + 1)
            if 0 <= at < start:
                start, found = at, name
        return text if found is None else f"{text[:start]}[secret {found}]"


def _spellings(value: str) -> list[str]:
    """Also as JSON and Python quote it, and line by line, as a log shows a key of several lines."""
    quoted = (json.dumps(value), json.dumps(value, ensure_ascii=False), repr(value))
    return [value, *(each[1:-1] for each in quoted), *value.splitlines()]
