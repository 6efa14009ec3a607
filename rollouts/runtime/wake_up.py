"""Wakes those who wait for something in storage to change."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from rollouts.runtime.progress import progress

POLL_SECONDS = 2


class WakeUp:
    """It carries nothing and may be lost between processes, so listeners also look every few seconds."""

    def __init__(self) -> None:
        self._next = asyncio.Event()

    def notify(self) -> None:
        self._next.set()
        self._next = asyncio.Event()

    async def __aiter__(self) -> AsyncIterator[None]:
        """Yields at once, and then after each `notify`. One that comes while the listener is busy is not missed."""
        while True:
            notified = self._next
            yield
            progress.polls += 1
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(POLL_SECONDS):
                    await notified.wait()
