"""Lets hundreds of agents wait on the web server, and arrive all at once, without slowing its pages."""

import asyncio
import json
import re
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from django.core.handlers.asgi import ASGIHandler
from django.core.handlers.base import BaseHandler
from django.db import connection
from django.http import HttpResponse
from redis import RedisError

AGENTS_ROUTES = re.compile(r"/api/v1/(runs/[0-9]+/)?claims/")
UNAVAILABLE = "The broker or the run's collector does not answer. Try again."

Answer = tuple[int, dict[str, Any] | None]


class Deferred(HttpResponse):
    """A view's response whose status and body are awaited on the event loop, after the view has returned."""

    def __init__(self, answer: Callable[[], Awaitable[Answer]]) -> None:
        super().__init__(status=202, content_type="application/json")
        self._answer = answer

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
        # One, so that a burst takes no more than its share. It keeps its connection to the database.
        self._thread, self._plain = ThreadPoolExecutor(1, "agents"), BaseHandler()
        self._plain.load_middleware()

    async def run_get_response(self, request: Any) -> Any:
        """Django cancels this when the client hangs up, so that no task goes to an agent that has gone."""
        if not AGENTS_ROUTES.match(request.path_info):
            return await super().run_get_response(request)
        response = await asyncio.get_running_loop().run_in_executor(self._thread, self._respond, request)
        if isinstance(response, Deferred):
            await response.settle()
        return response

    def _respond(self, request: Any) -> Any:
        try:
            return self._plain.get_response(request)
        finally:
            if connection.errors_occurred:
                connection.close()
