"""What the web server and a collector's desk say to each other through the broker, so that workers open no port.

A claim lives in its collector's memory alone, and ends with it. A request goes onto a list, and its answer is
published on a channel of its own, which tells the desk whether anybody was still listening.
"""

import json
import re
from typing import Any, NamedTuple, Self

import redis.asyncio
from django.conf import settings
from django.utils.crypto import salted_hmac

from webapp.broker import ANSWER_SECONDS

BEAT_SECONDS = 2
ALIVE_SECONDS = 15
REMEMBERED_SECONDS = 3600
"""For how long the broker remembers that a claim was finished, or a desk closed."""
CLOSED = b"closed"
ENDED = {"ended": True}
"""The answer to any request of a claim that has lapsed, or was withdrawn."""
MAX_PUBLISHED_BYTES = 2**22
"""The broker drops a subscriber that is sent 32 MiB. So a larger message waits under a key, which is published."""
MAX_CONNECTIONS = 2**15


class Names(NamedTuple):
    """Of a run's keys in the broker."""

    run: int

    def of(self, *parts: str) -> str:
        return ".".join([f"coppice.{settings.SESSION_COOKIE_NAME}.claims.{self.run}", *parts])


class ClaimId(NamedTuple):
    run: int
    desk: str
    name: str

    @classmethod
    def parse(cls, text: str) -> Self | None:
        match = re.fullmatch(r"([0-9]{1,18})-([0-9a-f]{12})-([0-9a-f]{32})", text)
        return cls(int(match[1]), match[2], match[3]) if match else None

    def __str__(self) -> str:
        return f"{self.run}-{self.desk}-{self.name}"

    @property
    def key(self) -> str:
        """The web server checks it without the database, and before it reads a body."""
        return f"sk-{salted_hmac('claim', str(self), algorithm='sha256').hexdigest()}"


def connect() -> redis.asyncio.Redis:
    return redis.asyncio.Redis.from_url(
        settings.REDIS_URL,
        socket_connect_timeout=5 * ANSWER_SECONDS,
        socket_timeout=ALIVE_SECONDS,
        max_connections=MAX_CONNECTIONS,
    )


def packed(fields: dict[str, Any], body: bytes = b"") -> bytes:
    """A body follows as it came, so that the web server parses none."""
    return json.dumps(fields).encode() + b"\n" + body


def unpacked(message: bytes) -> tuple[dict[str, Any], bytes]:
    fields, _, body = message.partition(b"\n")
    return json.loads(fields), body
