"""A job's log, which cannot fill the disk however much its code prints."""

import contextlib
import io
import os
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO

MAX_CHARS, TAIL_CHARS, MAX_LINE_CHARS = 32 * 2**20, 2**18, 2**17
FULL = "[The log has reached its limit. Its last lines will follow when the attempt ends.]\n"


def write_log(output: int, path: Path, redact: Callable[[str], str], restyle: Callable[[str], str]) -> None:
    """Copies from a pipe until every writer has closed it. `restyle` makes a stored line of a printed one."""
    with os.fdopen(output, encoding="utf-8", errors="replace", newline="") as pipe:
        with contextlib.suppress(OSError), path.open("w", 1, "utf-8", newline="") as log:
            lines, room = map(restyle, _lines(pipe, redact)), MAX_CHARS
            for line in lines:
                if (room := room - log.write(line)) <= 0:
                    log.write(restyle(FULL))
                    log.writelines(_tail(lines))
        while pipe.read(io.DEFAULT_BUFFER_SIZE):  # The disk is full, which must not block the job.
            pass


def _lines(pipe: IO[str], redact: Callable[[str], str]) -> Iterator[str]:
    """A long one is redacted before it is cut, so that no half of a secret is left."""
    while line := pipe.readline(2 * MAX_LINE_CHARS):
        if len(line) > MAX_LINE_CHARS:
            yield f"{redact(line)[:MAX_LINE_CHARS]} [cut]\n"
            while line and not line.endswith(("\n", "\r")):
                line = pipe.readline(MAX_LINE_CHARS)
        else:
            yield line


def _tail(lines: Iterator[str]) -> deque[str]:
    kept: deque[str] = deque()
    size = 0
    for line in lines:
        kept.append(line)
        size += len(line)
        while size > TAIL_CHARS:
            size -= len(kept.popleft())
    return kept
