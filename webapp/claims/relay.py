"""Passes an agent's model calls to its claim's gateway. It bypasses Django, and never asks the database."""

import asyncio
import hmac
import json
import re
from contextlib import suppress
from typing import Any

from redis import RedisError

from rollouts.gateway.anthropic_messages import AnthropicMessages
from rollouts.gateway.dialect import Dialect
from rollouts.gateway.refusals import Refusal, Unauthorized
from rollouts.gateway.routes import MAX_BODY_BYTES
from webapp.accounts.authentication import bearer_secret
from webapp.api.body_limit import too_large
from webapp.claims import wire
from webapp.claims.handler import UNAVAILABLE
from webapp.claims.requests import Line, open_line
from webapp.claims.wire import ClaimId

PREFIX = "/gateway/"
CALL_SECONDS = 3600
PASSED_HEADERS = ("content-type", "content-encoding", "anthropic-version")
PLAIN_PATH = re.compile(r"v1(/[\w:@-][\w.:@-]*)+", re.ASCII)
"""No segment may lead out of the claim's own routes."""
LAPSED = "The key is wrong, or its claim has ended: it was finished, lapsed or withdrawn. Claim another task."


def base_path(claim: ClaimId) -> str:
    return f"{PREFIX}{claim}/v1"


async def relay(scope: dict[str, Any], receive: Any, send: Any) -> None:
    await _Call(scope, receive, send).run()


class _Call:
    def __init__(self, scope: dict[str, Any], receive: Any, send: Any) -> None:
        self._method, self._receive, self._send = scope["method"], receive, send
        self._headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]}
        self._claim, _, self._path = scope["path"].removeprefix(PREFIX).partition("/")
        self._has_begun = False

    async def run(self) -> None:
        try:
            claim = self._admitted()
            if (body := await self._body()) is not None:
                async with open_line(claim.run) as line, asyncio.timeout(CALL_SECONDS):
                    await self._pass_on(line, claim, body)
        except Refusal as refusal:
            await self._refuse(refusal)
        except (RedisError, TimeoutError):
            await self._refuse(Refusal(503, "unavailable", UNAVAILABLE))

    def _admitted(self) -> ClaimId:
        claim = ClaimId.parse(self._claim)
        keys = bearer_secret(self._headers.get("authorization", "")), self._headers.get("x-api-key", "")
        if not claim or not any(hmac.compare_digest(key.encode(), claim.key.encode()) for key in keys):
            raise Unauthorized(LAPSED)
        if not PLAIN_PATH.fullmatch(self._path):
            raise Refusal(404, "unknown_url", "There is no such route. The gateway's are below /v1.")
        return claim

    async def _body(self) -> bytes | None:
        """None if the agent has hung up."""
        body, limit = bytearray(), MAX_BODY_BYTES
        while (message := await self._receive())["type"] == "http.request":
            body += message.get("body", b"")
            if len(body) > limit:
                raise Refusal(413, "request_too_large", too_large("body", limit))
            if not message.get("more_body"):
                return bytes(body)
        return None

    async def _pass_on(self, line: Line, claim: ClaimId, body: bytes) -> None:
        headers = {name: self._headers[name] for name in PASSED_HEADERS if name in self._headers}
        if not await line.send(claim, "call", body, method=self._method, path=self._path, headers=headers):
            raise Unauthorized(LAPSED)
        answering, hanging_up = (
            asyncio.create_task(self._pass_back(line, claim)),
            asyncio.ensure_future(self._receive()),
        )
        try:
            await asyncio.wait([answering, hanging_up], return_when=asyncio.FIRST_COMPLETED)
            if answering.done():
                return answering.result()
            with suppress(RedisError):
                await line.send(claim, "hang up")
        finally:
            for task in (answering, hanging_up):
                task.cancel()
            await asyncio.gather(answering, hanging_up, return_exceptions=True)

    async def _pass_back(self, line: Line, claim: ClaimId) -> None:
        while True:
            part, text = await line.answer(claim)
            if part == wire.ENDED:
                raise Unauthorized(LAPSED)
            await self._write(part["status"], part["content_type"], text, is_last=part["is_last"])
            if part["is_last"]:
                return

    async def _refuse(self, refusal: Refusal) -> None:
        if self._has_begun:  # The connection is closed in mid-stream, which no client takes for a reply.
            return
        is_anthropic = "/messages" in self._path or "anthropic-version" in self._headers
        error = (AnthropicMessages if is_anthropic else Dialect).error(refusal)
        await self._write(refusal.status, "application/json", json.dumps(error).encode(), is_last=True)

    async def _write(self, status: int, content_type: str, body: bytes, *, is_last: bool) -> None:
        if not self._has_begun:
            self._has_begun = True
            headers = {
                "content-type": content_type,
                "cache-control": "no-store",
                "x-content-type-options": "nosniff",
            }
            headers |= {"content-length": str(len(body))} if is_last else {"x-accel-buffering": "no"}
            encoded = [(name.encode(), value.encode()) for name, value in headers.items()]
            await self._send({"type": "http.response.start", "status": status, "headers": encoded})
        await self._send({"type": "http.response.body", "body": body, "more_body": not is_last})
