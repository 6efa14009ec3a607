"""A run's events, read once for all of its viewers in this process.

They come from Postgres. The broker only says when to look; without it a feed is a little slower and otherwise
the same. A viewer that is behind the recent events reads older ones from Postgres, at its own pace.
"""

import asyncio
import contextlib
import json
import logging
from collections import deque
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from typing import Any, NamedTuple

from channels.layers import get_channel_layer
from django.db import Error as DatabaseError
from django.db import connection
from django.db.models import QuerySet

from webapp.runs.models import Event
from webapp.runs.viewers import WAKE_SECONDS, viewers_group

logger = logging.getLogger(__name__)
BATCH = 200
RECENT = 500
POLL_SECONDS = 2.0
RESUBSCRIBE_SECONDS = 3600  # The channel layer forgets a group's members after a day.

# All feeds share one thread, and so one connection: connecting anew for each poll costs more than the poll.
_reader = ThreadPoolExecutor(1, thread_name_prefix="events")


class Encoded(NamedTuple):
    seq: int
    text: str


class Feed:
    def __init__(self, run_id: int) -> None:
        self._run_id = run_id
        self._recent: deque[Encoded] = deque(maxlen=RECENT)
        self._last_seq = 0
        self._woken, self._grown = asyncio.Event(), asyncio.Event()
        self.viewers = 0
        self.tasks = [asyncio.create_task(self._listen()), asyncio.create_task(self._follow())]

    async def after(self, seq: int) -> list[Encoded]:
        """Waits for the next events. If they could not be read, there are none: ask again."""
        await asyncio.sleep(0)  # Sending seldom waits, so a long replay would keep the loop to itself.
        while seq >= self._last_seq:
            await self._grown.wait()
        start = len(self._recent) - (self._last_seq - seq)  # Since `seq` has no gaps.
        if start >= 0:
            return list(islice(self._recent, start, start + BATCH))
        if not (older := await self._read(_events_after(self._run_id, seq))):
            await asyncio.sleep(POLL_SECONDS)
        return older

    async def _follow(self) -> None:
        while True:
            self._woken.clear()
            # It begins at the newest event, however long the run is.
            wanted = _events_after(self._run_id, self._last_seq) if self._recent else _newest(self._run_id)
            if events := await self._read(wanted):
                self._recent += events
                self._last_seq = events[-1].seq
                self._grown.set()
                self._grown.clear()
            if len(events) < BATCH:
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(POLL_SECONDS):
                        await self._woken.wait()

    async def _listen(self) -> None:
        layer: Any = get_channel_layer()
        group, channel = viewers_group(self._run_id), await layer.new_channel()
        try:
            while True:
                try:
                    async with asyncio.timeout(RESUBSCRIBE_SECONDS):
                        await layer.group_add(group, channel)
                        while True:
                            self._woken.set()  # The first time, for what was stored before subscribing.
                            await layer.receive(channel)
                except Exception as error:
                    logger.info("Polling for the events of run %s: %r", self._run_id, error)
                    await asyncio.sleep(POLL_SECONDS)
        finally:
            with contextlib.suppress(Exception):
                await asyncio.wait_for(layer.group_discard(group, channel), WAKE_SECONDS)

    async def _read(self, events: QuerySet[Event]) -> list[Encoded]:
        try:
            return await asyncio.wrap_future(_reader.submit(_encoded, events))
        except DatabaseError as error:
            logger.warning("The events of run %s could not be read: %s", self._run_id, error)
            _reader.submit(_close_connection)  # The next read connects anew.
            return []


_feeds: dict[int, Feed] = {}


@contextlib.asynccontextmanager
async def feed_of(run_id: int) -> AsyncIterator[Feed]:
    feed = _feeds[run_id] = _feeds.get(run_id) or Feed(run_id)
    feed.viewers += 1
    try:
        yield feed
    finally:
        feed.viewers -= 1
        if not feed.viewers:
            del _feeds[run_id]
            await asyncio.shield(_end(feed))


async def _end(feed: Feed) -> None:
    await cancel(feed.tasks)
    if not _feeds:
        await asyncio.wrap_future(_reader.submit(_close_connection))


async def cancel(tasks: list[asyncio.Task[None]]) -> None:
    """Asks until they have ended, because the Redis client can swallow a cancellation."""
    while tasks := [task for task in tasks if not task.done()]:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks, timeout=0.5)


def _newest(run_id: int) -> QuerySet[Event]:
    return Event.objects.filter(run_id=run_id).order_by("-seq")[:1]


def _events_after(run_id: int, seq: int) -> QuerySet[Event]:
    return Event.objects.filter(run_id=run_id, seq__gt=seq).order_by("seq")[:BATCH]


def _encoded(events: QuerySet[Event]) -> list[Encoded]:
    return [Encoded(event.seq, json.dumps(event.message())) for event in events]


def _close_connection() -> None:
    connection.close()
