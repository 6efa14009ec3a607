"""The parts of the `command` provider's settings."""

import re
from typing import Annotated, Literal

from pydantic import AfterValidator, Field

from rollouts.sandbox.codebase import ArchiveDigest, Files, is_unset
from rollouts.schema import Settings


def _is_plain(text: str) -> bool:
    return not re.search("[\0\ud800-\udfff]", text)


def _runnable(command: list[str]) -> list[str]:
    if not command[0] or not all(map(_is_plain, command)):
        raise ValueError("Give the program and then its arguments, each as an item of plain text.")
    return command


def _variables(variables: dict[str, str]) -> dict[str, str]:
    for name, value in variables.items():
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            raise ValueError(f"{name!r} is not a variable's name.")
        if not _is_plain(value):
            raise ValueError(f"The value of {name} is not plain text.")
    return variables


CommandLine = Annotated[list[str], Field(min_length=1, max_length=1000), AfterValidator(_runnable)]
Variables = Annotated[dict[str, str], Field(max_length=1000), AfterValidator(_variables)]


class Verify(Settings):
    """A command that scores the agent's folder once the agent has ended. It cannot call the model."""

    command: CommandLine
    """The program and its arguments. Its `task.json` has the hidden columns too."""
    files: Files = {}
    """The verifier's files, by relative path. The agent never sees them, and they overwrite any that it left."""
    files_archive: ArchiveDigest | None = Field(None, exclude_if=is_unset)
    """The hash of the verifier's uploaded folders and binary files. A run file's `files` sets it."""
    score: Literal["exit_status", "last_line"] = "exit_status"
    """Exit status 0 scores 1, or the number on the last line. 126 and 127 give no score, and any other scores 0."""
    timeout: float = Field(120, gt=0, le=86_400)
    """Seconds after which it is stopped, and scores 0: the code under test may never return."""
