"""Renders users' Jinja within limits. As a script it serves `TemplateProcess`, so it imports none of Coppice."""

import contextlib
import functools
import json
import pickle
import resource
import signal
import sys
from typing import Any

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

MAX_OUTPUT_CHARACTERS = 8_000_000
MAX_CPU_SECONDS = 5
MAX_MEMORY_BYTES = 2**30
jinja = ImmutableSandboxedEnvironment(
    undefined=jinja2.StrictUndefined,
    keep_trailing_newline=True,
    finalize=lambda value: "" if value is None else value,
)
_compiled = functools.lru_cache(maxsize=64)(jinja.from_string)


def rendered(template: str, row: dict[str, Any]) -> str:
    parts, length = [], 0
    for part in _compiled(template).generate({"row": row, **row}):
        if (length := length + len(part)) > MAX_OUTPUT_CHARACTERS:
            raise ValueError(f"it wrote more than the limit of {MAX_OUTPUT_CHARACTERS:,} characters")
        parts.append(part)
    return "".join(parts)


def _serve() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # It ends with its input.
    with contextlib.suppress(ValueError, OSError):  # macOS has no such limit.
        resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    while True:
        try:
            template, row, seconds = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        # The signal has no handler, so it ends the process even inside one long operation of C.
        signal.setitimer(signal.ITIMER_PROF, seconds)
        try:
            reply = {"text": rendered(template, row)}
        except MemoryError:
            reply = {"error": f"it needed more than the limit of {MAX_MEMORY_BYTES // 2**30} GiB of memory"}
        except Exception as error:
            reply = {"error": str(error)[:2000]}
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(reply), flush=True)


if __name__ == "__main__":
    _serve()
