"""Encrypts secrets, with a key that is never in the database."""

import base64
import hashlib

from cryptography.fernet import Fernet, InvalidToken
from django.conf import settings

from rollouts.errors import CoppiceError


def _cipher() -> Fernet:
    digest = hashlib.sha256(settings.ENCRYPTION_KEY.encode(errors="surrogateescape")).digest()
    return Fernet(base64.urlsafe_b64encode(digest))


def encrypt(value: str) -> str:
    return _cipher().encrypt(value.encode()).decode()


def decrypt(sealed: str, what: str) -> str:
    try:
        return _cipher().decrypt(sealed).decode()
    except InvalidToken:
        raise CoppiceError(
            f"{what} cannot be decrypted, because it was saved under another key. Restore the key "
            "(COPPICE_ENCRYPTION_KEY, or else secrets/encryption in the home), or enter the secret again."
        ) from None
