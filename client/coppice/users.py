"""Accounts, for administrators."""

from coppice.connection import Connection
from coppice.errors import CoppiceError
from coppice.records import Json


def set_active(connection: Connection, username: str, is_active: bool) -> Json:
    """The user's record afterwards."""
    # An empty filter would list everybody.
    found = [each for each in connection.each("users/", username=username) if each["username"] == username]
    if not found:
        raise CoppiceError(
            f"There is no user named '{username}' at {connection.url}. `coppice users list` has them all."
        )
    action = "reactivate" if is_active else "deactivate"
    return dict(connection.request("POST", f"users/{found[0]['id']}/{action}/"))
