"""Asks the server for chat completions, at the pace that it allows."""

import asyncio
import json
import re
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from operator import attrgetter
from typing import Any

import httpx

from rollouts.errors import ContextFull, CoppiceError, InfrastructureError
from rollouts.redaction import shortened
from rollouts.remote.config import RemoteModel
from rollouts.runtime.retries import raises, retried, retry_after

ATTEMPTS, FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 4, 1.5, 8
MAX_WAIT_SECONDS = 1200
"""For one reply, in all, on a server that limits the rate of requests."""
_OVERFLOW = re.compile(r"context[ _](length|size|window)|prompt is too long", re.IGNORECASE)


class _Unavailable(InfrastructureError):
    """It may well answer in a moment."""


class _Throttled(CoppiceError):
    def __init__(self, seconds: float) -> None:
        super().__init__(
            f"The model's server limits the rate of requests, and asks for {seconds:.0f} s more."
        )
        self.seconds = seconds


@asynccontextmanager
async def open_client(config: RemoteModel, secrets: Mapping[str, str]) -> AsyncIterator["ChatClient"]:
    key = secrets.get(config.api_key_secret or "", "").strip()
    if config.api_key_secret and not key:
        raise CoppiceError(f"Model '{config.model}' needs the environment's secret {config.api_key_secret}.")
    headers = {"Content-Type": "application/json", **({"Authorization": f"Bearer {key}"} if key else {})}
    limits = httpx.Limits(max_connections=config.concurrency)
    async with httpx.AsyncClient(headers=headers, timeout=None, limits=limits) as http:
        yield ChatClient(config, http)


class ChatClient:
    def __init__(self, config: RemoteModel, http: httpx.AsyncClient) -> None:
        self.config, self._http = config, http
        self._url = f"{config.url.rstrip('/').removesuffix('/chat/completions')}/chat/completions"
        self._slots = asyncio.Semaphore(config.concurrency)
        self._limit_name, self._not_before = "max_tokens", 0.0

    async def complete(self, messages: list[dict[str, Any]], tools: list[dict[str, Any]]) -> httpx.Response:
        """An `InfrastructureError` costs one rollout. Any other `CoppiceError` would meet every request alike."""
        optional = {"tools": tools or None, "temperature": self.config.temperature}
        body: dict[str, Any] = {"model": self.config.model, "messages": messages}
        body |= {name: value for name, value in optional.items() if value is not None}
        obeying = retried(raises(_Throttled), pause=attrgetter("seconds"), seconds=MAX_WAIT_SECONDS)
        patiently = retried(
            raises(_Unavailable),
            attempts=ATTEMPTS,
            pause=FIRST_PAUSE_SECONDS,
            longest_pause=LONGEST_PAUSE_SECONDS,
        )
        async with self._slots:
            return await obeying(patiently(self._ask))(body)

    async def _ask(self, body: dict[str, Any]) -> httpx.Response:
        limit_name = self._limit_name
        response = await self._post({**body, limit_name: self.config.max_tokens})
        status = response.status_code
        if response.is_success:
            return response
        refusal = f"The model's server answered {status}: {shortened(response.text, 500)}"
        if status in (429, 503) and (seconds := retry_after(response.headers)):
            self._not_before = time.monotonic() + min(seconds, MAX_WAIT_SECONDS)
            raise _Throttled(seconds)
        if status in (408, 429) or response.is_server_error:
            raise _Unavailable(refusal)
        if status not in (400, 413, 422):
            raise CoppiceError(refusal)
        if _OVERFLOW.search(response.text):
            raise ContextFull(refusal)
        if (
            limit_name == "max_tokens" and "max_completion_tokens" in response.text
        ):  # As OpenAI's newer models ask.
            self._limit_name = "max_completion_tokens"
            return await self._ask(body)
        raise InfrastructureError(refusal)

    async def _post(self, body: dict[str, Any]) -> httpx.Response:
        if (left := self._not_before - time.monotonic()) > 0:  # What one request was told holds for all.
            raise _Throttled(left)
        try:
            async with asyncio.timeout(self.config.timeout):
                return await self._http.post(self._url, content=json.dumps(body))
        except TimeoutError:
            raise InfrastructureError(f"The model gave no reply within {self.config.timeout:g} s.") from None
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise _Unavailable(f"The model's server could not be reached: {error!r}") from None
