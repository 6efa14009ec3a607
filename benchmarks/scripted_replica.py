"""An engine of fixed capacity that costs no CPU, put in the place of a separate collector's."""

import asyncio
import random
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

from rollouts.engines.base import Request
from rollouts.engines.weights import Weights
from rollouts.types import Call
from trainer.sampling import engines

FIRST_TOKEN, TOKENS = 3, 250


class ScriptedReplica:
    context_length, dtype, busy_seconds = 2048, "float32", 0.0

    def __init__(self, places: int, call_seconds: float) -> None:
        self._places, self._call_seconds, self._version = asyncio.Semaphore(places), call_seconds, 0

    async def load(self, weights: Weights) -> None:
        self._version = weights.version

    async def generate(self, request: Request) -> Call:
        async with self._places:
            version = self._version
            await asyncio.sleep(self._call_seconds)
        length, chance = request.sampling.max_tokens, random.Random(request.seed)
        ids = [FIRST_TOKEN + chance.randrange(TOKENS) for _ in range(length)]
        return Call(request.prompt_ids, ids, [-5.5] * length, [version] * length, finish_reason="length")


def install(places: int, call_seconds: float) -> None:
    @asynccontextmanager
    async def open_replica(
        config: Any, folder: Any, store: Any, first_load: Any, adapter: Any = None, *, images: bool = False
    ) -> AsyncIterator[ScriptedReplica]:
        await first_load(engine := ScriptedReplica(places, call_seconds))
        yield engine

    engines.open_replica = open_replica
