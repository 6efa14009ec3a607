"""Reaches an OpenEnv server, and shares out its sessions."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

import aiohttp

from rollouts.errors import CoppiceError, InfrastructureError
from rollouts.providers.openenv.config import OpenEnvSettings
from rollouts.providers.openenv.session import Refusal, Session
from rollouts.redaction import shortened
from rollouts.runtime.retries import retried

MAX_MESSAGE_BYTES = 64 * 2**20
CLOSE_SECONDS = 2
FIRST_PAUSE_SECONDS, LONGEST_PAUSE_SECONDS = 0.01, 1.5


class ServerFull(InfrastructureError):
    """No session came free in time."""


class OpenEnvClient:
    def __init__(
        self, config: OpenEnvSettings, http: aiohttp.ClientSession, notify: Callable[[str], Awaitable[None]]
    ) -> None:
        self._config, self._http, self._notify = config, http, notify
        # Made once the server names its capacity, so that our rollouts queue here and do not poll it.
        self._seats: asyncio.Semaphore | None = None

    async def request(self, path: str, body: dict[str, Any] | None = None) -> Any:
        url = f"{self._config.url}/{path}"
        try:
            async with (
                asyncio.timeout(self._config.timeout),
                self._http.request("GET" if body is None else "POST", url, json=body) as response,
            ):
                if response.ok:
                    return await response.json(content_type=None)
                detail = shortened(await response.text(errors="replace"), 200)
        except (aiohttp.ClientError, TimeoutError) as error:
            raise self._unreachable(error) from None
        except ValueError:
            raise CoppiceError(f"{url} did not answer in JSON. Is it an OpenEnv server?") from None
        hint = "Check api_key_secret." if response.status in (401, 403) else detail
        raise CoppiceError(f"The OpenEnv server answered {url} with status {response.status}. {hint}")

    @asynccontextmanager
    async def episode(
        self, arguments: dict[str, Any], patience: float
    ) -> AsyncIterator[tuple[Session, dict[str, Any]]]:
        """A session that was reset with `arguments`, and its answer. A full server gets `patience` seconds."""
        is_seated, deadline = False, time.monotonic() + patience

        def may_wait(outcome: object) -> bool:
            return isinstance(outcome, ServerFull) and time.monotonic() < deadline

        @retried(may_wait, pause=FIRST_PAUSE_SECONDS, longest_pause=LONGEST_PAUSE_SECONDS)
        async def begin(stack: AsyncExitStack) -> tuple[Session, dict[str, Any]]:
            nonlocal is_seated, deadline
            if self._seats and not is_seated:
                # Only the rollout's own deadline bounds this wait, since those ahead are making progress.
                await stack.enter_async_context(self._seats)
                is_seated, deadline = True, time.monotonic() + patience
            async with AsyncExitStack() as attempt:
                session = await attempt.enter_async_context(await self._connect())
                try:
                    first = await session.ask("reset", arguments)
                except Refusal as refusal:
                    if refusal.code != "CAPACITY_REACHED":
                        raise
                    await self._learn_capacity(refusal.details.get("max_sessions"))
                    raise ServerFull(f"The OpenEnv server had no free session for {patience:g} s.") from None
                stack.push_async_exit(attempt.pop_all())
                return session, first

        async with AsyncExitStack() as stack:
            yield await begin(stack)

    async def _learn_capacity(self, capacity: Any) -> None:
        if self._seats is None and isinstance(capacity, int) and capacity > 0:
            self._seats = asyncio.Semaphore(capacity)
            await self._notify(
                f"Rollouts are waiting for the OpenEnv server at {self._config.url}, whose capacity is "
                f"{capacity}. Raise its max_concurrent_envs to go faster."
            )

    async def _connect(self) -> Session:
        try:
            async with asyncio.timeout(self._config.timeout):
                socket = await self._http.ws_connect(
                    f"{self._config.url}/ws",
                    max_msg_size=MAX_MESSAGE_BYTES,
                    timeout=aiohttp.ClientWSTimeout(ws_close=CLOSE_SECONDS),
                )
        except (aiohttp.ClientError, TimeoutError) as error:
            self._seats = None  # It may come back with another capacity.
            raise self._unreachable(error) from None
        return Session(socket, self._config.timeout)

    def _unreachable(self, error: Exception) -> InfrastructureError:
        reason = str(error) or f"It did not answer within {self._config.timeout:g} s."
        return InfrastructureError(f"The OpenEnv server at {self._config.url} cannot be reached.\n{reason}")
