"""Tokens and sign-in links. Whoever can read the home can reach its database, so these need no login."""

from pathlib import Path

from rollouts.errors import CoppiceError
from webapp.local.address import public_url
from webapp.local.database import open_database
from webapp.local.locks import running_url


def new_owner_token(home: Path, name: str = "coppice token", days: int | None = None) -> str:
    with open_database(home):
        from webapp.accounts.services import TOKEN_DAYS, create_token, instance_owner

        return create_token(instance_owner(), name, TOKEN_DAYS if days is None else days)[1]


def new_sign_in_link(home: Path, username: str | None) -> str:
    if not (url := public_url() or running_url(home)):
        raise CoppiceError(f"No instance is up in {home}. `coppice up` starts one, and prints a link.")
    with open_database(home):
        from webapp.accounts.models import User
        from webapp.accounts.services import create_sign_in_path, instance_owner
        from webapp.fields import storable

        if username is None:
            return url + create_sign_in_path(instance_owner())
        if not (user := User.objects.filter(username=storable(username), is_active=True).first()):
            raise CoppiceError(f"There is no active user named '{username}'.")
        return url + create_sign_in_path(user)
