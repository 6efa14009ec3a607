"""A job's secrets on their way from the supervisor to the subprocess."""

import contextlib
import json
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
