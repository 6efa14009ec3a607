"""Wakes another job's process, through the broker. Listeners also poll, so a lost wake-up only delays."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator

import redis
import redis.asyncio
from django.conf import settings
from django.db import transaction

from rollouts.runtime.wake_up import WakeUp
from webapp.broker import ANSWER_SECONDS, broker_client

_client = functools.cache(lambda _url: broker_client())


def wake(run_id: int, side: str) -> None:
    """`side` is `learner` or `collectors`. It is sent once the transaction commits."""

    def send() -> None:
        with contextlib.suppress(redis.RedisError):
            _client(settings.REDIS_URL).publish(_channel(run_id, side), b"")

    transaction.on_commit(send)


@contextlib.asynccontextmanager
async def listening(run_id: int, side: str, wake_up: WakeUp) -> AsyncIterator[None]:
    task = asyncio.create_task(_listen(_channel(run_id, side), wake_up))
    try:
        yield
    finally:
        task.cancel()


async def _listen(channel: str, wake_up: WakeUp) -> None:
    while True:
        client = redis.asyncio.Redis.from_url(settings.REDIS_URL, socket_connect_timeout=ANSWER_SECONDS)
        with contextlib.suppress(redis.RedisError, OSError):
            async with client, client.pubsub() as subscription:
                await subscription.subscribe(channel)
                while True:
                    if await subscription.get_message(timeout=ANSWER_SECONDS):
                        wake_up.notify()
        await asyncio.sleep(ANSWER_SECONDS)


def _channel(run_id: int, side: str) -> str:
    return f"coppice.run.{run_id}.{side}"
