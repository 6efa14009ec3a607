"""Batches calls in a way that does not depend on when they are made.

A batch's company changes its rounding, and so in time the tokens that are drawn. Here calls go to the engine in
rounds: one begins when every rollout that is being played waits for a reply, and holds their calls in a fixed order.
"""

import asyncio
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from rollouts.engines.base import Engine, Request
from rollouts.types import Call


class TimedEngine(Engine, Protocol):
    busy_seconds: float


@dataclass(eq=False)
class Room:
    """Rollouts of which only `capacity` are played at once. The others begin in order, as places come free."""

    capacity: int


@dataclass(eq=False)
class Seat:
    """One rollout's engine."""

    batcher: "DeterministicBatcher"
    room: Room
    context_length: int

    async def generate(self, request: Request) -> Call:
        return await self.batcher.generate(self, request)


@dataclass(eq=False)
class _Asked:
    seat: Seat
    request: Request
    turn: asyncio.Future[None]


class DeterministicBatcher:
    def __init__(self, new_engine: Callable[[], TimedEngine]) -> None:
        self._new_engine, self._engine = new_engine, new_engine()
        self._seated: Counter[Room] = Counter()
        self._waiting: set[_Asked] = set()
        self._in_round: set[_Asked] = set()
        self._earlier_seconds = 0.0

    @property
    def busy_seconds(self) -> float:
        return self._earlier_seconds + self._engine.busy_seconds

    def seat(self, room: Room) -> Seat:
        """The rollouts that are to share rounds must all be seated before any of them calls."""
        if not self._seated.total():  # An empty cache, which is all that a resumed run has.
            self._earlier_seconds, self._engine = self.busy_seconds, self._new_engine()
        self._seated[room] += 1
        return Seat(self, room, self._engine.context_length)

    def leave(self, seat: Seat) -> None:
        self._seated[seat.room] -= 1
        self._look_soon()

    async def generate(self, seat: Seat, request: Request) -> Call:
        asked = _Asked(seat, request, asyncio.get_running_loop().create_future())
        self._waiting.add(asked)
        self._look_soon()
        try:
            await asked.turn
            return await self._engine.generate(request)
        finally:
            self._waiting.discard(asked)
            self._in_round.discard(asked)
            self._look_soon()

    def _look_soon(self) -> None:
        """Not at once, so that calls which one rollout makes side by side share a round."""
        asyncio.get_running_loop().call_soon(self._begin_round_if_all_wait)

    def _begin_round_if_all_wait(self) -> None:
        playing = sum(min(count, room.capacity) for room, count in self._seated.items())
        if self._in_round or len(self._waiting) < playing:
            return
        if len({each.seat for each in self._waiting}) >= playing:
            self._in_round, self._waiting = self._waiting, set()
            for each in sorted(self._in_round, key=lambda each: (each.request.prompt_ids, each.request.seed)):
                if not each.turn.cancelled():
                    each.turn.set_result(None)
