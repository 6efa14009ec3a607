"""The engine: sends each call to the least loaded server, and again if that server is lost."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator
from typing import TypeVar

from rollouts.engines.base import Request
from rollouts.engines.vllm.client import Client, ServerLost
from rollouts.engines.vllm.process import VllmProcess
from rollouts.engines.vllm.serving import Serving
from rollouts.engines.vllm.supervisor import ServerSupervisor
from rollouts.engines.vllm.updates import check_present
from rollouts.engines.weights import Weights
from rollouts.errors import CoppiceError
from rollouts.runtime.retries import raises, retried
from rollouts.types import Call

MAX_ATTEMPTS = 10
RETRY_SECONDS = 1.0
"""Long enough for a supervisor to see what a call saw first."""
T = TypeVar("T")


class VllmEngine:
    def __init__(self, serving: Serving, clients: list[Client], process: VllmProcess | None) -> None:
        self.context_length = serving.context_length
        self.dtype = ""
        """The servers' arithmetic, once they are up."""
        self._supervisors = [ServerSupervisor(serving, client, process, self._announce) for client in clients]
        self._tasks: list[asyncio.Task[None]] = []
        self._changed, self._queue, self._loading = asyncio.Event(), asyncio.Lock(), asyncio.Lock()
        self._name: str | None = None
        self._in_flight, self._busy_since, self._busy_before = 0, 0.0, 0.0

    @property
    def busy_seconds(self) -> float:
        return self._busy_before + (time.perf_counter() - self._busy_since if self._in_flight else 0.0)

    @property
    def failure(self) -> Exception | None:
        """Why it has stopped for good."""
        return next((supervisor.failure for supervisor in self._supervisors if supervisor.failure), None)

    async def start(self) -> None:
        self._tasks = [asyncio.create_task(supervisor.run()) for supervisor in self._supervisors]
        await self._until(lambda: all(supervisor.held for supervisor in self._supervisors))
        self.dtype, *others = sorted(
            {supervisor.traits.dtype for supervisor in self._supervisors if supervisor.traits}
        )
        if others:
            raise CoppiceError(
                f"The servers of engine.vllm.urls compute in {self.dtype} and in {others[0]}. "
                "Start them with the same --dtype."
            )

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        await asyncio.gather(*(supervisor.release() for supervisor in self._supervisors))

    async def generate(self, request: Request) -> Call:
        @retried(raises(ServerLost), attempts=MAX_ATTEMPTS, pause=RETRY_SECONDS)
        async def sample() -> Call:
            async with self._queue:
                supervisor = await self._until(self._least_loaded)
            with self._busy():
                return await supervisor.sample(request)

        try:
            return await sample()
        except ServerLost as loss:
            raise CoppiceError(f"vLLM failed one call {MAX_ATTEMPTS} times. At the last, {loss}") from None

    async def load(self, weights: Weights) -> None:
        async with self._loading:
            if weights.name != self._name:
                check_present(weights)
            self._name = weights.name
            for supervisor in self._supervisors:
                supervisor.want(weights)
            await self._until(lambda: self._all_hold(weights))

    def _all_hold(self, weights: Weights) -> bool:
        for supervisor in self._supervisors:
            if supervisor.missed and supervisor.missed[0] is weights:
                raise supervisor.missed[1]
        return all(supervisor.held is weights for supervisor in self._supervisors)

    def _least_loaded(self) -> ServerSupervisor | None:
        ready = [supervisor for supervisor in self._supervisors if supervisor.load is not None]
        return min(ready, key=lambda supervisor: supervisor.load or 0.0, default=None)

    async def _until(self, find: Callable[[], T | None]) -> T:
        """It needs no deadline of its own: each of a supervisor's waits has one, and ends in its `failure`."""
        while True:
            if failure := self.failure:
                raise failure
            if found := find():
                return found
            await self._changed.wait()

    def _announce(self) -> None:
        self._changed.set()
        self._changed.clear()

    @contextlib.contextmanager
    def _busy(self) -> Iterator[None]:
        if not self._in_flight:
            self._busy_since = time.perf_counter()
        self._in_flight += 1
        try:
            yield
        finally:
            self._in_flight -= 1
            if not self._in_flight:
                self._busy_before += time.perf_counter() - self._busy_since
