"""The permission to write what a worker runs or reaches: code, commands, URLs and paths."""

from collections.abc import Iterator, Mapping

from webapp.accounts.models import User
from webapp.errors import NeedsCodePermission

PERMISSION = "projects.write_code"

Found = Iterator[tuple[str, str]]
"""Each field, and what it holds."""


def may_write_code(user: User) -> bool:
    return user.has_perm(PERMISSION)


def require_code_permission(user: User, fields: Mapping[str, str]) -> None:
    """`fields` says what each holds, such as "A URL"."""
    if fields and not may_write_code(user):
        ending = "needs the permission to write code, which only an administrator can give."
        raise NeedsCodePermission({name: f"{what} {ending}" for name, what in fields.items()})
