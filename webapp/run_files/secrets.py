"""What a secret may be. The command line checks this too, without loading Django."""

import re
from typing import Any

from rollouts.errors import InvalidInput
from rollouts.redaction import MIN_SECRET_LENGTH

NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,99}")
MAX_SECRETS = 64
MAX_SECRET_BYTES = 32_768
RESERVED_NAMES = {
    *("OPENAI_BASE_URL", "OPENAI_API_BASE", "OPENAI_API_KEY", "OPENAI_MODEL"),
    *("ANTHROPIC_BASE_URL", "ANTHROPIC_API_KEY", "ANTHROPIC_MODEL"),
    *("PATH", "HOME", "TMPDIR", "LANG"),
}
RESERVED_PREFIX = "COPPICE_"


def checked_secrets(changes: Any) -> dict[str, str | None]:
    """Values by name, with None for one to delete. No message quotes a value, or a name that might be one."""
    if not isinstance(changes, dict):
        raise InvalidInput({"secrets": "This should be a mapping from names to values."})
    if not all(NAME.fullmatch(name) for name in changes):
        rule = "A name has up to 100 letters, digits and underscores, and does not start with a digit."
        raise InvalidInput({"secrets": rule})
    problems = {
        f"secrets.{name}": problem
        for name, value in changes.items()
        if value is not None and (problem := _problem(name, value))
    }
    if problems:
        raise InvalidInput(problems)
    return changes


def _problem(name: str, value: Any) -> str | None:
    if name in RESERVED_NAMES or name.startswith(RESERVED_PREFIX):
        return "Coppice sets this variable itself. Choose another name."
    if not isinstance(value, str):
        return "A value is text, or null to delete the secret."
    if len(value) < MIN_SECRET_LENGTH:
        return (
            f"A value needs {MIN_SECRET_LENGTH} characters or more, or redacting it would hide ordinary text."
        )
    if re.search("[\0\ud800-\udfff]", value):
        return "A variable cannot hold NUL or a lone surrogate."
    if len(value.encode()) > MAX_SECRET_BYTES:
        return f"A value has at most {MAX_SECRET_BYTES:,} bytes."
    return None
