"""The owner, tokens and sign-in links. Only a secret's digest is stored."""

import hashlib
import secrets
from contextlib import suppress
from datetime import timedelta

from django.contrib.auth.hashers import make_password
from django.db import DatabaseError
from django.utils import timezone

from rollouts.errors import InvalidInput
from webapp.accounts.models import ApiToken, SignInLink, User
from webapp.errors import checked_name

SIGN_IN_LINK_LIFETIME = timedelta(hours=24)
TOKEN_DAYS = 90
MAX_TOKEN_DAYS = 730
LAST_USE_PRECISION = timedelta(minutes=1)


def instance_owner() -> User:
    """The first administrator. One without a password is made if there is none."""
    if owner := User.objects.filter(is_superuser=True, is_active=True).order_by("id").first():
        return owner
    defaults = {"is_superuser": True, "is_staff": True, "password": make_password(None)}
    return User.objects.get_or_create(username="owner", defaults=defaults)[0]


def create_token(
    user: User, name: str, days: int = TOKEN_DAYS, *, parent: ApiToken | None = None
) -> tuple[ApiToken, str]:
    """The record, and the secret, which cannot be had again. It never outlives the token that asked for it."""
    if not 1 <= days <= MAX_TOKEN_DAYS:
        raise InvalidInput({"days": f"A token lasts from 1 to {MAX_TOKEN_DAYS} days."})
    secret, expires_at = f"cop_{secrets.token_urlsafe(32)}", timezone.now() + timedelta(days=days)
    if parent:
        expires_at = min(expires_at, parent.expires_at)
    token = user.tokens.create(name=checked_name(name), digest=_digest(secret), expires_at=expires_at)
    return token, secret


def valid_token(secret: str) -> ApiToken | None:
    """Also notes that it was used."""
    now = timezone.now()
    tokens = ApiToken.objects.filter(digest=_digest(secret), expires_at__gt=now, user__is_active=True)
    token = tokens.select_related("user").first()
    if token and (token.last_used_at is None or now - token.last_used_at > LAST_USE_PRECISION):
        with suppress(DatabaseError):  # A database whose disk is full can still be read.
            ApiToken.objects.filter(pk=token.pk).update(last_used_at=now)
    return token


def create_sign_in_path(user: User) -> str:
    secret = secrets.token_urlsafe(32)
    SignInLink.objects.filter(expires_at__lt=timezone.now()).delete()
    SignInLink.objects.create(
        user=user, digest=_digest(secret), expires_at=timezone.now() + SIGN_IN_LINK_LIFETIME
    )
    return f"/sign-in/{secret}/"


def redeem_sign_in_link(secret: str) -> User | None:
    links = SignInLink.objects.filter(
        digest=_digest(secret), expires_at__gt=timezone.now(), user__is_active=True
    )
    link = links.select_related("user").first()
    # Of two requests at once, only the one that deletes the row gets in.
    return link.user if link and links.delete()[0] else None


def _digest(secret: str) -> str:
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()
