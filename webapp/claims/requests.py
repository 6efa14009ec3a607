"""The web server's end of the claims. Its waits hold neither a thread nor a connection to the database."""

import asyncio
import functools
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Any

from django.conf import settings
from redis import RedisError

from webapp.claims import wire
from webapp.claims.wire import BEAT_SECONDS, ClaimId, Names

CLAIM_SECONDS = 30
ANSWER_SECONDS = 30
MISSED_BEATS = 3
"""A broker that was restarted has forgotten every desk until its next beat."""


class Line:
    """The channel on which one request is answered."""

    def __init__(self, broker: Any, names: Names, subscription: Any) -> None:
        self.broker, self.names, self._subscription = broker, names, subscription
        self.channel = names.of("answers", secrets.token_hex(12))
        self.was_interrupted = False

    async def subscribe(self) -> None:
        """What came too late for the connection's last request is passed over."""
        async with asyncio.timeout(ANSWER_SECONDS):
            await self._subscription.subscribe(self.channel)
            while (await self._subscription.get_message(timeout=ANSWER_SECONDS) or {}).get(
                "type"
            ) != "subscribe":
                pass

    async def hear(self) -> tuple[dict[str, Any], bytes] | None:
        """None if nothing came within a beat."""
        self.was_interrupted = True
        message = await self._subscription.get_message(timeout=BEAT_SECONDS)
        self.was_interrupted = False
        if not message or message["type"] != "message":
            return None
        data = message["data"] if message["data"].startswith(b"{") else await self.broker.get(message["data"])
        return wire.unpacked(data) if data else None

    async def send(self, claim: ClaimId, verb: str, body: bytes = b"", **fields: Any) -> bool:
        """False if the claim's desk has closed."""
        key = self.names.of("requests", claim.desk)
        request = wire.packed({"verb": verb, "claim": claim.name, "channel": self.channel, **fields}, body)
        commands = self.broker.pipeline(transaction=False).rpush(key, request).expire(key, ANSWER_SECONDS)
        *_, alive = await commands.get(self.names.of("alive", claim.desk)).execute()
        return bool(alive != wire.CLOSED)

    async def answer(self, claim: ClaimId) -> tuple[dict[str, Any], bytes]:
        """The desk's next, or `ENDED` once the desk is gone. The caller sets the deadline."""
        missed = 0
        while not (heard := await self.hear()):
            alive = await self.broker.get(self.names.of("alive", claim.desk))
            missed = 0 if alive else missed + 1
            if alive == wire.CLOSED or missed == MISSED_BEATS:
                return wire.ENDED, b""
        return heard


@functools.lru_cache(maxsize=1)
def _broker(_loop: object, _url: str) -> Any:
    return wire.connect()


@functools.lru_cache(maxsize=1)
def _idle_subscriptions(_broker: object) -> list[Any]:
    """Connecting anew would take longer than all the rest of a call."""
    return []


@asynccontextmanager
async def open_line(run: int) -> AsyncIterator[Line]:
    broker = _broker(asyncio.get_running_loop(), settings.REDIS_URL)
    idle = _idle_subscriptions(broker)
    async with AsyncExitStack() as closing:
        while True:
            is_new = not idle
            subscription = await closing.enter_async_context(broker.pubsub() if is_new else idle.pop())
            line = Line(broker, Names(run), subscription)
            try:
                await line.subscribe()
                break
            except RedisError:
                if is_new:
                    raise
                await closing.aclose()  # The broker has been restarted since.
        yield line
        if not line.was_interrupted:
            with suppress(RedisError):
                await subscription.unsubscribe(line.channel)
                idle.append(subscription)
                closing.pop_all()


async def wait_for_claim(run: int, has_ended: Callable[[], Awaitable[bool]]) -> dict[str, Any] | None:
    async with open_line(run) as line:
        waiting, deadline = line.names.of("waiting"), time.monotonic() + CLAIM_SECONDS - 3 * BEAT_SECONDS
        await line.broker.pipeline().rpush(waiting, line.channel).expire(waiting, 2 * CLAIM_SECONDS).execute()
        try:
            while not (claim := await _offer(line)) and time.monotonic() < deadline and not await has_ended():
                pass
        except BaseException:
            with suppress(RedisError):
                await line.broker.lrem(waiting, 1, line.channel)
            raise
        if claim or await line.broker.lrem(waiting, 1, line.channel):
            return claim
        return await _offer(line)  # A desk has just chosen this agent, and its task would wait to lapse.


async def _offer(line: Line) -> dict[str, Any] | None:
    """A desk first says nothing, to learn whether the agent is still here."""
    while (heard := await line.hear()) and not heard[0]:
        pass
    return heard[0] if heard else None


async def ask(claim: ClaimId, verb: str, **fields: Any) -> dict[str, Any]:
    async with open_line(claim.run) as line, asyncio.timeout(ANSWER_SECONDS):
        answer = (await line.answer(claim))[0] if await line.send(claim, verb, **fields) else wire.ENDED
        is_repeated = verb == "finish" and answer == wire.ENDED
        return (
            {} if is_repeated and await line.broker.exists(line.names.of("finished", claim.name)) else answer
        )
