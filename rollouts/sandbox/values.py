"""Helpers for what users' functions return."""

import asyncio
import dataclasses
import enum
import functools
import inspect
import math
from collections import deque
from collections.abc import Mapping
from typing import Any

from rollouts.sandbox.images import as_url


@functools.cache
def _event_loop() -> asyncio.AbstractEventLoop:
    # One for the life of the process, since clients that users keep between calls are bound to it.
    return asyncio.new_event_loop()


def awaited(result: Any) -> Any:
    """The value of a plain or an async function's result."""
    return _event_loop().run_until_complete(result) if inspect.isawaitable(result) else result


def json_values(value: Any) -> Any:
    """In strict JSON types. Keys become text, NaN None, an image its `data:` URL, and what is unknown its text."""
    if isinstance(value, enum.Enum):
        return json_values(value.value)
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, Mapping):
        return {str(key): json_values(item) for key, item in value.items()}
    if isinstance(value, set | frozenset):
        return json_values(sorted(value, key=str))
    if isinstance(value, list | tuple | deque):
        return [json_values(item) for item in value]
    if isinstance(value, type):
        return str(value)
    if dataclasses.is_dataclass(value):
        return {field.name: json_values(getattr(value, field.name)) for field in dataclasses.fields(value)}
    if url := as_url(value):
        return url
    plain = getattr(value, "tolist", None) or getattr(value, "model_dump", None)
    return json_values(plain()) if plain else str(value)
