"""Carries a request from the web server to an endpoint's job and back. Through the broker, so workers open no port."""

import json
import secrets
import time
from typing import Any

import redis
from django.conf import settings
from django.db import connection

from rollouts.gateway.refusals import Refusal
from webapp.broker import broker_client
from webapp.serving.models import Endpoint

REPLY_SECONDS = 600
CHECK_SECONDS = 5
MAX_WAITING = 256


def requests_key(endpoint_id: int) -> str:
    return f"coppice.{settings.SESSION_COOKIE_NAME}.endpoint.{endpoint_id}"  # Instances may share a broker.


def ask(endpoint: Endpoint, route: str, body: dict[str, Any]) -> tuple[int, str, str]:
    """The answer's status, content type and text."""
    _check(endpoint)
    key = requests_key(endpoint.pk)
    request = {"route": route, "body": body, "reply_to": f"{key}.{secrets.token_hex(16)}"}
    began = checked = time.monotonic()
    try:
        with broker_client() as broker:
            if broker.llen(key) >= MAX_WAITING:
                raise Refusal(429, "rate_limit_exceeded", f"{MAX_WAITING} requests are waiting already.")
            broker.pipeline().rpush(key, json.dumps(request)).expire(key, REPLY_SECONDS).execute()
            while time.monotonic() - began < REPLY_SECONDS:
                connection.close()  # Many long waits would otherwise use up Postgres's connections.
                if reply := broker.blpop([request["reply_to"]], 1):
                    status, content_type, text = json.loads(reply[1])
                    return status, content_type, text
                if time.monotonic() - checked > CHECK_SECONDS:
                    _check(Endpoint.objects.get(pk=endpoint.pk), attempt=endpoint.attempt)
                    checked = time.monotonic()
    except redis.RedisError:
        raise Refusal(503, "unavailable", "The broker does not answer.") from None
    raise Refusal(504, "timeout", f"The model had not answered after {REPLY_SECONDS} s.")


def _check(endpoint: Endpoint, attempt: int | None = None) -> None:
    if endpoint.has_ended or endpoint.requested:
        cause = endpoint.error.partition("\n")[0] or "Serve its checkpoint again."
        raise Refusal(410, "endpoint_ended", f"This endpoint has ended. {cause}")
    if not endpoint.is_ready or attempt not in (None, endpoint.attempt):
        raise Refusal(503, "unavailable", f"The model is not ready. {endpoint.phase}")
