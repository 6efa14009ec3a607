"""A run's events over a websocket.

Each viewer asks the run's feed for what follows the last event that it was sent, so none is skipped or
repeated, and nothing queues up for one that is slow.
"""

import asyncio
import contextlib
import logging
import re
from typing import Any
from urllib.parse import parse_qs

from channels.generic.websocket import AsyncWebsocketConsumer

from webapp.runs.feed import cancel, feed_of

logger = logging.getLogger(__name__)
MAX_SEND_SECONDS = 60
INTERNAL_ERROR = 1011


class RunEvents(AsyncWebsocketConsumer):
    channel_layer_alias = "none"  # Channels would end the socket on any error of the broker.

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        self._tasks: list[asyncio.Task[None]] = []
        try:
            # A viewer that reads nothing could not be sent a closing message either, so it is just left.
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(None) as self._deadline:
                    await super().__call__(scope, receive, send)
        finally:
            await cancel(self._tasks)

    async def connect(self) -> None:
        run_id = int(self.scope["url_route"]["kwargs"]["run_id"])
        after = parse_qs(self.scope["query_string"].decode("latin-1")).get("after", ["0"])[-1]
        if not re.fullmatch("[0-9]{1,18}", after):
            return await self.close()
        await self.accept()
        self._tasks.append(asyncio.create_task(self._relay(run_id, int(after))))

    async def receive(self, text_data: str | None = None, bytes_data: bytes | None = None, **_: Any) -> None:
        """Viewers have nothing to say."""

    async def _relay(self, run_id: int, after: int) -> None:
        try:
            async with feed_of(run_id) as feed:
                while True:
                    for event in await feed.after(after):
                        await self._send_in_time(event.text)
                        after = event.seq
        except OSError:
            pass  # The viewer left in the middle of a batch.
        except Exception:
            logger.exception("The events of run %s could not be sent.", run_id)
            await self.close(INTERNAL_ERROR)

    async def _send_in_time(self, text: str) -> None:
        self._deadline.reschedule(asyncio.get_running_loop().time() + MAX_SEND_SECONDS)
        await self.send(text)
        self._deadline.reschedule(None)
