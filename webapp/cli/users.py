"""`coppice users`."""

import json

from rich.table import Table

from coppice.connection import Connection
from coppice.users import set_active
from webapp.local.terminal import console, plain, say


def list_users(client: Connection, *, as_json: bool) -> None:
    found = sorted(client.results("users/"), key=lambda user: user["username"])
    if as_json:
        print(json.dumps(found, indent=2))
        return
    table = Table("User", "Status", "Administrator", "Last signed in", box=None, pad_edge=False)
    for user in found:
        status = "active" if user["is_active"] else "deactivated"
        last = (user["last_login"] or "never")[:10]
        table.add_row(plain(user["username"]), status, "yes" if user["is_administrator"] else "", last)
    console.print(table)


def change_user(client: Connection, username: str, *, is_active: bool, as_json: bool) -> None:
    user = set_active(client, username, is_active)
    if as_json:
        print(json.dumps(user, indent=2))
    elif is_active:
        say(f"{username} is active. Webhooks that were turned off stay off until an owner turns them on.")
    else:
        say(f"{username} is deactivated. Their runs go on. `coppice users reactivate {username}` undoes it.")
