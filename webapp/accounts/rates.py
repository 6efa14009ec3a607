"""Limits each user's rate of requests. The broker does the counting, and without it nothing is refused."""

import functools
import logging
import math
import time
from collections.abc import Callable
from typing import Any

import redis
from django.conf import settings
from django.http import HttpRequest, HttpResponse
from django.utils.deprecation import MiddlewareMixin
from rest_framework.request import Request
from rest_framework.throttling import BaseThrottle

from webapp.accounts.signing_in import TooManyAttempts
from webapp.broker import broker_client
from webapp.pages.responses import render_page

logger = logging.getLogger(__name__)
WINDOW_SECONDS = 60
REST_SECONDS = 10
"""How long a broker that has failed is left alone, so that not every request waits for it."""
COUNT = """
local count = redis.call('INCR', KEYS[1])
if count == 1 then redis.call('EXPIRE', KEYS[1], ARGV[1]) end
return {count, redis.call('PTTL', KEYS[1])}
"""


class _Counter:
    def __init__(self) -> None:
        self._count = broker_client().register_script(COUNT)
        self._resting_until = 0.0

    def seconds_to_wait(self, key: str) -> int:
        if time.monotonic() < self._resting_until:
            return 0
        try:
            count, milliseconds_left = self._count([key], [WINDOW_SECONDS])
        except redis.RedisError as error:
            self._resting_until = time.monotonic() + REST_SECONDS
            logger.warning("Requests are not limited while the broker is away: %s", error)
            return 0
        return max(1, math.ceil(milliseconds_left / 1000)) if count > settings.REQUESTS_PER_MINUTE else 0


_counter_at = functools.cache(lambda _broker_url: _Counter())


def _seconds_to_wait(user: Any, *, by_token: bool) -> int:
    """Counts a request. A user's tokens share an allowance, so a runaway script leaves them their browser."""
    if not (settings.REQUESTS_PER_MINUTE and user.is_authenticated):
        return 0
    key = f"coppice:requests:{user.pk}:{'tokens' if by_token else 'browsers'}"
    return _counter_at(settings.REDIS_URL).seconds_to_wait(key)


class ApiRateLimit(BaseThrottle):
    def allow_request(self, request: Request, view: Any) -> bool:
        self._seconds = _seconds_to_wait(request.user, by_token=request.auth is not None)
        return not self._seconds

    def wait(self) -> int:
        return self._seconds


class PageRateLimit(MiddlewareMixin):
    """The same for pages and the admin. It also answers a sign-in that was throttled."""

    def process_view(self, request: HttpRequest, view: Callable[..., Any], *_: Any) -> HttpResponse | None:
        if not getattr(view, "login_required", True):  # The API's views are among these.
            return None
        seconds = _seconds_to_wait(request.user, by_token=False)
        return _refusal(request, "accounts/too_many_requests.html", seconds) if seconds else None

    def process_exception(self, request: HttpRequest, error: Exception) -> HttpResponse | None:
        if isinstance(error, TooManyAttempts):
            return _refusal(request, "accounts/too_many_attempts.html", error.seconds)
        return None


def _refusal(request: HttpRequest, template: str, seconds: int) -> HttpResponse:
    context = {"seconds": seconds, "minutes": math.ceil(seconds / 60)}
    response = render_page(request, template, context, status=429)
    response["Retry-After"] = seconds
    return response
