"""Changes that users make to their own credentials. They are above `accounts` because they are audited."""

from webapp.accounts import services
from webapp.accounts.models import ApiToken, User
from webapp.projects import audit


def create_own_token(
    user: User, name: str, days: int = services.TOKEN_DAYS, *, parent: ApiToken | None = None
) -> tuple[ApiToken, str]:
    token, secret = services.create_token(user, name, days, parent=parent)
    return audit.note("create", token), secret


def revoke_token(user: User, token_id: int) -> bool:
    """False if the user has no such token."""
    if token := user.tokens.filter(pk=token_id).first():
        audit.note("revoke", token)
        token.delete()
    return token is not None
