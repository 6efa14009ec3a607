"""A job's secrets on their way from the supervisor to the subprocess, and out of what it writes."""

import contextlib
import io
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import IO

from rollouts.redaction import Redactor

Secrets = list[dict[str, str]]
"""Those of each of the job's environments, in order."""


def redactor_of(secrets: Secrets) -> Redactor:
    values: dict[str, str] = {}
    for position, own in enumerate(secrets):
        for name, value in own.items():
            # Two environments may have different values under one name.
            values[name if values.get(name, value) == value else f"{name} ({position + 1})"] = value
    return Redactor(values)


def send_secrets(secrets: Secrets, pipe: IO[bytes]) -> None:
    """The subprocess thus uses the very values that its log is searched for, even if one is edited meanwhile."""
    with contextlib.suppress(BrokenPipeError):  # It has died, and its exit code will say so.
        pipe.write(json.dumps(secrets).encode() + b"\n")
        pipe.flush()


def receive_secrets(pipe: IO[bytes]) -> Secrets:
    return list(json.loads(pipe.readline()))


def write_log(output: int, path: Path, redact: Callable[[str], str]) -> None:
    """Copies from a pipe until every writer has closed it. Whole lines, so that no secret is cut in two."""
    with os.fdopen(output, encoding="utf-8", errors="replace", newline="") as lines:
        with contextlib.suppress(OSError), path.open("w", 1, "utf-8", newline="") as log:
            for line in lines:
                log.write(redact(line))
        while lines.read(io.DEFAULT_BUFFER_SIZE):  # The disk is full, which must not block the job.
            pass
