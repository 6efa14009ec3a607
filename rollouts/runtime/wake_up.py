"""Wakes those who wait for something in storage to change."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from rollouts.runtime.progress import progress

POLL_SECONDS = 2


class Bell:
    """A ring carries nothing and may be lost between processes, so listeners also look every few seconds."""

    def __init__(self) -> None:
        self._next_ring = asyncio.Event()

    def ring(self) -> None:
        self._next_ring.set()
        self._next_ring = asyncio.Event()

    async def __aiter__(self) -> AsyncIterator[None]:
        """Yields at once, and then after each ring. One that comes while the listener is busy is not missed."""
        while True:
            rung = self._next_ring
            yield
            progress.polls += 1
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(POLL_SECONDS):
                    await rung.wait()
