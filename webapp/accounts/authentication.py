from typing import cast

from django.http import HttpRequest
from rest_framework.authentication import BaseAuthentication
from rest_framework.exceptions import AuthenticationFailed
from rest_framework.request import Request

from webapp.accounts.models import ApiToken, User
from webapp.accounts.services import valid_token


def bearer_secret(header: str) -> str:
    scheme, _, secret = header.partition(" ")
    return secret.strip() if scheme.lower() == "bearer" else ""


class BearerAuthentication(BaseAuthentication):
    def authenticate(self, request: Request) -> tuple[User, ApiToken] | None:
        header = request.headers.get("Authorization")
        if not header:
            return None
        if token := valid_token(bearer_secret(header)):
            return token.user, token
        raise AuthenticationFailed(
            "The token is unknown, revoked or expired, or its user is deactivated. "
            "Send a valid one as 'Authorization: Bearer TOKEN'."
        )

    def authenticate_header(self, request: Request) -> str:
        return "Bearer"


def user_of(request: HttpRequest) -> User:
    """The login middleware lets no anonymous request reach a page."""
    return cast(User, request.user)
