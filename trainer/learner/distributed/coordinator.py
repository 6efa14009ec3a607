"""The leader's hold on the other processes: it gives their commands one at a time, and notices when one fails."""

import asyncio
import contextlib
import time
import traceback
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from rollouts.errors import CoppiceError
from rollouts.modeling.device import on_device
from trainer.learner.distributed.node import Node, process_name
from trainer.learner.distributed.ranks import Ranks
from trainer.learner.distributed.rendezvous import (
    HEARTBEAT_SECONDS,
    POLL_SECONDS,
    SILENCE_SECONDS,
    Brief,
    LearnerEnded,
    ProcessLost,
    Rendezvous,
)

R = TypeVar("R")
CAUSE_SECONDS = 5
"""How long to wait, after a broken connection, for word of what broke it."""
CLOSE_SECONDS = 10
COMMAND_SECONDS = 24 * 3600


class Coordinator:
    def __init__(self, brief: Brief) -> None:
        self._brief, self._learner = brief, brief.config.learner
        self._rendezvous = Rendezvous.hosting(brief)
        self.address = self._rendezvous.address
        self._node = Node(self.address, 0, brief)
        self._turn = asyncio.Lock()
        self._tasks: set[asyncio.Task[Any]] = set()
        self._heard: dict[int, tuple[int, float]] = {}
        """Each rank's count of heartbeats, and since when it has stood there."""
        self._next_roll_call = 0.0
        self._ranks: Ranks | None = None
        self._failure: asyncio.Future[CoppiceError] = asyncio.Future()

    async def launch(self) -> None:
        try:
            await self._node.launch()
        finally:
            self._failure = self._start(self._first_failure())

    async def expect(self, word: str, seconds: float, advice: str = "") -> dict[int, str]:
        """What each other rank has posted under `word`, once all have."""
        deadline, others = time.monotonic() + seconds, range(1, self._learner.ranks)
        while missing := [rank for rank in others if self._rendezvous.read(f"{word}/{rank}") is None]:
            if time.monotonic() > deadline:
                late = process_name(missing[0], self._learner)
                raise CoppiceError(f"{late} had not {word} after {seconds:g} seconds. {advice}".strip())
            await self.guard(asyncio.sleep(POLL_SECONDS))
        return {rank: self._rendezvous.read(f"{word}/{rank}") or "" for rank in others}

    async def connect(self) -> Ranks:
        self._rendezvous.post("connect")
        self._ranks = await self.guard(on_device(Ranks, self._rendezvous, self._brief, 0))
        return self._ranks

    async def run(self, command: Callable[..., Coroutine[Any, Any, R]], *arguments: Any, alone: bool) -> R:
        """Has every rank run the method of its `RankWorker`. Once begun it goes on, even if the caller is cancelled.

        A command that works `alone` cannot be left waiting for another rank, so a rank's failure does not cut it short.
        """

        async def in_turn() -> R:
            async with self._turn:
                assert self._ranks
                await self.guard(self._ranks.broadcast([command.__name__, arguments]))
                return await (command(*arguments) if alone else self.guard(command(*arguments)))

        return await asyncio.shield(self._start(in_turn()))

    async def guard(self, work: Coroutine[Any, Any, R]) -> R:
        """The result of `work`, unless any process fails first. If `work` fails, all do: they are out of step."""
        if self._failure.done():
            work.close()
            await self.watch()
        task = self._start(work)
        either: list[asyncio.Future[Any]] = [task, self._failure]
        await asyncio.wait(either, timeout=COMMAND_SECONDS, return_when="FIRST_COMPLETED")
        if not task.done():
            task.cancel()
            if not self._failure.done():
                self._rendezvous.conclude(
                    CoppiceError(f"The learner's processes were stuck for {COMMAND_SECONDS} seconds.")
                )
            await self.watch()
        if error := task.exception():
            if not isinstance(error, CoppiceError):
                await asyncio.wait([self._failure], timeout=CAUSE_SECONDS)
                if not self._failure.done():  # Whoever watches hears first, and only of its text.
                    traceback.print_exception(error)
            cause = self._rendezvous.conclude(error)
            await asyncio.wait([self._failure], timeout=CAUSE_SECONDS)
            raise cause from error
        return task.result()

    async def watch(self) -> None:
        raise await asyncio.shield(self._failure)

    async def close(self, error: Exception | None) -> None:
        self._rendezvous.conclude(
            error or LearnerEnded("The learner has ended."), "The leader" if error else ""
        )
        for task in self._tasks - {self._failure}:
            task.cancel()
        await asyncio.wait([self._failure], timeout=2 * CLOSE_SECONDS)
        await asyncio.to_thread(self._node.close)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(CLOSE_SECONDS):  # Other nodes need the store to learn how it ended.
                while self._rendezvous.count("nodes"):  # noqa: ASYNC110
                    await asyncio.sleep(POLL_SECONDS)
        if self._ranks:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(asyncio.shield(on_device(self._ranks.close)), CLOSE_SECONDS)
        self._rendezvous.close()

    def _start(self, work: Coroutine[Any, Any, R]) -> asyncio.Task[R]:
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._forget)
        return task

    def _forget(self, task: asyncio.Task[Any]) -> None:
        self._tasks.remove(task)
        if not task.cancelled():
            task.exception()  # Its caller may have been cancelled. The next one hears of the failure.

    async def _first_failure(self) -> CoppiceError:
        while not (cause := self._rendezvous.outcome()):
            if loss := self._node.loss() or self._silence():
                self._rendezvous.conclude(loss)
            else:
                await asyncio.sleep(POLL_SECONDS)
        # Which ends any wait for them. Not awaited: one that is stuck in a collective may be slow to die.
        self._start(asyncio.to_thread(self._node.close))
        if self._ranks:
            with contextlib.suppress(TimeoutError, RuntimeError):
                await asyncio.wait_for(asyncio.to_thread(self._ranks.abort), CLOSE_SECONDS)
        return cause

    def _silence(self) -> ProcessLost | None:
        """A machine that loses its power or its network closes no connection."""
        now = time.monotonic()
        if now < self._next_roll_call:
            return None
        self._next_roll_call = now + HEARTBEAT_SECONDS
        for rank in range(1, self._learner.ranks):
            beats = self._rendezvous.count(f"heartbeats/{rank}")
            if rank not in self._heard or self._heard[rank][0] != beats:
                self._heard[rank] = beats, now
            elif beats and now - self._heard[rank][1] > SILENCE_SECONDS:
                return ProcessLost(
                    f"{process_name(rank, self._learner)} has been silent for {SILENCE_SECONDS} seconds."
                )
        return None
