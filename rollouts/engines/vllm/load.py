"""Reads a server's `/metrics`: how many calls it should be given, and whether it is getting on with them."""

import re
import time

from rollouts.engines.vllm.client import Client, ServerLost
from rollouts.errors import CoppiceError
from rollouts.runtime.progress import moved

FIRST_LIMIT = 64
LEAST_QUEUE = 8
STALL_SECONDS = 300.0


class ServerLoad:
    """Keeps the server's queue short but not empty. A call that waits here gets the newest weights when sent."""

    def __init__(self, client: Client, max_batch: int) -> None:
        self._client, self._max_batch = client, max_batch
        self.limit = min(FIRST_LIMIT, max_batch)
        self._tokens, self._progressed_at = 0.0, time.monotonic()

    async def read(self, in_flight: int) -> None:
        await self._client.get("/health")
        metrics = await self._client.get("/metrics")
        running, waiting, prompted, generated = (
            self._total(metrics, name)
            for name in (
                *("num_requests_running", "num_requests_waiting"),
                *("prompt_tokens_total", "generation_tokens_total"),
            )
        )
        limit = running + max(LEAST_QUEUE, running // 4) if waiting else max(self.limit, 2 * in_flight)
        self.limit = min(int(limit), self._max_batch)
        self._follow(prompted + generated, in_flight)

    def _follow(self, tokens: float, in_flight: int) -> None:
        """`/health` says nothing of an engine that hangs, nor of one that was replaced between two readings."""
        if tokens < self._tokens:
            raise ServerLost("its counters began again, so it has been restarted")
        if tokens > self._tokens:
            moved()
        if tokens > self._tokens or not in_flight:
            self._tokens, self._progressed_at = tokens, time.monotonic()
        elif time.monotonic() - self._progressed_at > STALL_SECONDS:
            raise ServerLost(f"it had calls to work on, and computed no token for {STALL_SECONDS:g} s")

    def _total(self, metrics: str, name: str) -> float:
        if not (values := re.findall(rf"^vllm:{name}(?:{{.*}})? (\S+)$", metrics, re.MULTILINE)):
            raise CoppiceError(
                f"{self._client.title} does not report vllm:{name}. Start it without --disable-log-stats."
            )
        return sum(map(float, values))
