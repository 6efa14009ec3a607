"""A collector's gateway: who may call it, and for which rollout. It listens only once a provider asks."""

import asyncio
import contextlib
import os
import re
import secrets
import socket
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path

from aiohttp import web

from rollouts.errors import CoppiceError
from rollouts.gateway.access import Access, Accesses
from rollouts.gateway.routes import application
from rollouts.policy import Policy

LOOPBACK = "127.0.0.1"


class Gateway(contextlib.AsyncExitStack):
    """Binds `COPPICE_GATEWAY_BIND` (a host, or host:port) and advertises `COPPICE_GATEWAY_URL`."""

    socket_path: Path
    """The same server on a Unix socket, for a sandbox that has no network."""

    def __init__(self) -> None:
        super().__init__()
        self.accesses = Accesses(shared_key=f"sk-{secrets.token_urlsafe(24)}")
        self._origin: str | None = None
        self._starting = asyncio.Lock()

    async def origin(self) -> str:
        """The advertised scheme, host and port."""
        async with self._starting:
            self._origin = self._origin or await self._listen()
            return self._origin

    @contextlib.asynccontextmanager
    async def access(self, policy: Policy) -> AsyncIterator[Access]:
        """A URL and key for one rollout. They die with the block, and so do its calls in flight."""
        async with self.accesses.grant(policy, await self.origin()) as access:
            yield access

    async def _listen(self) -> str:
        bind = os.environ.get("COPPICE_GATEWAY_BIND") or LOOPBACK
        host, port = parse_bind(bind)
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            listener = socket.create_server((host, port), family=family, backlog=4096)
        except OSError as error:
            raise CoppiceError(f"The gateway cannot listen on COPPICE_GATEWAY_BIND={bind}: {error}") from None
        self.enter_context(listener)
        self.socket_path = (
            Path(self.enter_context(tempfile.TemporaryDirectory(prefix="coppice-"))) / "gateway"
        )
        # A client that hangs up aborts its generation, which then carries no loss.
        runner = web.AppRunner(
            application(self.accesses), handler_cancellation=True, access_log=None, shutdown_timeout=1
        )
        await runner.setup()
        self.push_async_callback(runner.cleanup)
        await web.SockSite(runner, listener, backlog=4096).start()
        await web.UnixSite(runner, self.socket_path, backlog=4096).start()
        named = socket.getfqdn() if host in ("0.0.0.0", "::") else f"[{host}]" if ":" in host else host
        advertised = os.environ.get("COPPICE_GATEWAY_URL") or f"http://{named}:{{port}}"
        return advertised.replace("{port}", str(listener.getsockname()[1])).rstrip("/")


def parse_bind(bind: str) -> tuple[str, int]:
    """Reads `host`, `host:port`, `:port`, `[v6]`, `[v6]:port` or a bare IPv6 address. Port 0 is any free one."""
    bind = bind.strip()
    if bind.count(":") > 1 and not bind.startswith("["):
        bind = f"[{bind}]"
    match = re.fullmatch(r"(?:\[([\w:.%]+)\]|([\w.-]*))(?::([0-9]{1,5}))?", bind)
    if not match or int(match[3] or 0) > 65535 or (match[2] or "").isdigit():
        raise CoppiceError(
            f"COPPICE_GATEWAY_BIND must be a host or host:port, such as 10.0.0.5:8100, not {bind}."
        )
    return match[1] or match[2] or LOOPBACK, int(match[3] or 0)
