"""Reaches an OpenAI-compatible server at the pace that it allows, for judges and for a model that demonstrates."""

import asyncio
import itertools
import json
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import asynccontextmanager
from operator import attrgetter
from typing import Any, Protocol

import httpx

from rollouts.errors import CoppiceError, InfrastructureError
from rollouts.redaction import shortened
from rollouts.runtime.retries import raises, retried, retry_after

ATTEMPTS, FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 4, 1.5, 8
MAX_WAIT_SECONDS = 1200
"""For one answer, in all, on a server that limits the rate of requests."""


class Address(Protocol):
    @property
    def url(self) -> str: ...

    @property
    def api_key_secret(self) -> str | None: ...

    @property
    def concurrency(self) -> int: ...


class _Unavailable(InfrastructureError):
    """It may well answer in a moment."""


class _RateLimited(CoppiceError):
    def __init__(self, name: str, seconds: float) -> None:
        super().__init__(f"{name} limits the rate of requests, and asks for a wait of {seconds:.0f} s more.")
        self.seconds = seconds


@asynccontextmanager
async def open_chat_server(
    address: Address, secrets: Mapping[str, str], *, name: str, user: str
) -> AsyncIterator["ChatServer"]:
    """Messages call the server `name`, and whatever needs its key `user`."""
    key = secrets.get(address.api_key_secret or "", "").strip()
    if address.api_key_secret and not key:
        raise CoppiceError(f"{user} needs the environment's secret {address.api_key_secret}.")
    headers = {"Content-Type": "application/json", **({"Authorization": f"Bearer {key}"} if key else {})}
    limits = httpx.Limits(max_connections=address.concurrency)
    async with httpx.AsyncClient(headers=headers, timeout=None, limits=limits) as http:
        yield ChatServer(address, name, http)


class ChatServer:
    """Its callers set the deadlines, and read every response that is not worth another attempt."""

    def __init__(self, address: Address, name: str, http: httpx.AsyncClient) -> None:
        self._name, self._http = name, http
        self._url = f"{address.url.rstrip('/').removesuffix('/chat/completions')}/chat/completions"
        self._slots = asyncio.Semaphore(address.concurrency)
        self._not_before = 0.0

    async def ask(
        self, attempt: Callable[[bool], Awaitable[httpx.Response]], seconds: float | None = None
    ) -> httpx.Response:
        """`attempt` calls `post`, and is told if it is the last. `seconds` counts no wait that the server asks for."""

        @retried(raises(_RateLimited), pause=attrgetter("seconds"), seconds=MAX_WAIT_SECONDS)
        async def obeying() -> httpx.Response:
            numbers = itertools.count(1)

            @retried(
                raises(_Unavailable),
                attempts=ATTEMPTS,
                pause=FIRST_PAUSE_SECONDS,
                longest_pause=LONGEST_PAUSE_SECONDS,
            )
            async def patiently() -> httpx.Response:
                return await attempt(next(numbers) == ATTEMPTS)

            async with asyncio.timeout(seconds):
                return await patiently()

        async with self._slots:
            return await obeying()

    async def post(self, body: dict[str, Any]) -> httpx.Response:
        if (left := self._not_before - time.monotonic()) > 0:  # What one request was told holds for all.
            raise _RateLimited(self._name, left)
        try:
            response = await self._http.post(self._url, content=json.dumps(body))
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise _Unavailable(f"{self._name} could not be reached: {error!r}") from None
        if response.status_code in (429, 503) and (seconds := retry_after(response.headers)):
            self._not_before = time.monotonic() + min(seconds, MAX_WAIT_SECONDS)
            raise _RateLimited(self._name, seconds)
        if response.status_code in (408, 429) or (response.is_server_error and response.status_code != 501):
            raise _Unavailable(self.refusal(response))
        return response

    def refusal(self, response: httpx.Response) -> str:
        return f"{self._name} answered {response.status_code}: {shortened(response.text, 500)}"
