"""Errors of the services, beside those in `rollouts.errors`."""

from rollouts.errors import CoppiceError, InvalidInput
from webapp.fields import storable

MAX_NAME_LENGTH = 200


class Conflict(CoppiceError):
    """The record's status forbids the action."""


def checked_name(name: str) -> str:
    name = name.strip()
    if not name:
        raise InvalidInput({"name": "This is required."})
    if len(name) > MAX_NAME_LENGTH:
        raise InvalidInput({"name": f"A name has at most {MAX_NAME_LENGTH} characters."})
    return storable(name)


class NeedsCodePermission(InvalidInput):
    """The fields are valid, and this user may not write them."""
