"""Lets hundreds of agents wait on the web server, and arrive all at once, without slowing its pages."""

import asyncio
import json
import re
from collections.abc import Awaitable, Callable
from typing import Any

from django.core.handlers.asgi import ASGIHandler
from django.db import connection
from django.http import HttpResponse
from redis import RedisError

AGENTS_ROUTES = re.compile(r"/api/v1/(runs/[0-9]+/)?claims/")
AT_ONCE = 2
"""Of agents' requests in Django. Each takes a thread and a connection to the database, for milliseconds."""
UNAVAILABLE = "The broker or the run's collector does not answer. Try again."

Answer = tuple[int, dict[str, Any] | None]


class Deferred(HttpResponse):
    """A view's response whose status and body are awaited on the event loop, after the view has returned."""

    def __init__(self, answer: Callable[[], Awaitable[Answer]]) -> None:
        super().__init__(status=202, content_type="application/json")
        self._answer = answer
        if not connection.in_atomic_block:
            connection.close()

    async def settle(self) -> None:
        try:
            self.status_code, body = await self._answer()
        except (RedisError, TimeoutError):
            self.status_code, body = 503, {"detail": UNAVAILABLE}
        if body is None:
            del self["Content-Length"]
        else:
            self.content = json.dumps(body)
            self["Content-Length"] = len(self.content)


class Handler(ASGIHandler):
    def __init__(self) -> None:
        super().__init__()
        self._turns = asyncio.Semaphore(AT_ONCE)

    async def run_get_response(self, request: Any) -> Any:
        """Django cancels this when the client hangs up, so that no task goes to an agent that has gone."""
        if not AGENTS_ROUTES.match(request.path_info):
            return await super().run_get_response(request)
        async with self._turns:
            response = await super().run_get_response(request)
        if isinstance(response, Deferred):
            await response.settle()
        return response
