"""The log files of a run's attempts and parts, read a bounded piece at a time."""

import codecs
import os
from dataclasses import dataclass
from pathlib import Path

from webapp.jobs.models import Job
from webapp.runs.models import Run

MAX_BYTES = 64 * 1024
MAX_LOGS = 200
CONTINUATION_BYTES = bytes(range(0x80, 0xC0))


@dataclass(frozen=True)
class Log:
    name: str
    title: str
    path: Path


@dataclass(frozen=True)
class Piece:
    text: str
    offset: int
    """The byte at which `text` begins."""
    next_offset: int
    size: int


def logs_of(run: Run) -> list[Log]:
    """Newest first, the run's own before its parts'. A request can name only these, and never a path."""
    found = []
    for attempt in range(run.attempt, 0, -1)[:MAX_LOGS]:
        found += _logs_of(run, attempt, f"attempt-{attempt}", f"Attempt {attempt}")
    for part in run.parts.filter(attempt__gt=0).order_by("-id")[:MAX_LOGS]:
        found += _logs_of(part, part.attempt, f"part-{part.pk}", f"{part} ({part.status})")
    return found


def _logs_of(job: Job, attempt: int, name: str, title: str) -> list[Log]:
    printed = Log(name, title, job.folder / f"attempt-{attempt}.log")
    stacks = Log(f"{name}-stacks", f"{title}: stacks at its stall", job.stacks_path(attempt))
    return [printed, stacks] if stacks.path.exists() else [printed]


def read(log: Log, offset: int | None = None) -> Piece:
    """From `offset`, or else the end of the log. It never cuts a character in two."""
    try:
        file = log.path.open("rb")
    except FileNotFoundError:  # Its process has yet to start.
        return Piece("", 0, 0, 0)
    with file:
        size = os.fstat(file.fileno()).st_size
        start = max(0, size - MAX_BYTES) if offset is None else min(offset, size)
        file.seek(start)
        data = file.read(min(MAX_BYTES, size - start))
    end = start + len(data)
    if offset is None and start:
        data = data.partition(b"\n")[2] or data.lstrip(CONTINUATION_BYTES)
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    text = decoder.decode(data)
    return Piece(text, end - len(data), end - len(decoder.getstate()[0]), size)
