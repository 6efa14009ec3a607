"""`run.play`: calls an agent on many episodes at once, and tells its bugs from its bad luck."""

import asyncio
import contextvars
import inspect
import json
import threading
import time
import traceback
from collections.abc import Awaitable, Callable, Coroutine
from concurrent import futures
from contextlib import suppress
from typing import Any, SupportsFloat

from coppice.claims import GIVE_BACK_SECONDS, Claims
from coppice.connection import log
from coppice.episode import AsyncEpisode, Episode
from coppice.errors import CoppiceError, Unreachable
from coppice.threads import start

Agent = Callable[[Episode], SupportsFloat | None] | Callable[[AsyncEpisode], Awaitable[SupportsFloat | None]]

CLAIMERS = 8
"""The most requests for a claim at once, however many episodes could start."""
FAILED_ROUNDS = 3
FAILED_TASKS = 5
WIND_DOWN_SECONDS = 5


def check_concurrency(concurrency: int) -> None:
    if not isinstance(concurrency, int) or concurrency < 1:
        raise CoppiceError(f"concurrency: Give a whole number from 1 up, not {concurrency!r}.")


class Failures:
    """Decides when an agent is broken, from its failures since it last finished an episode.

    An outage fails all running episodes together, so they count as one round. A bad row fails round after
    round, so an agent that has worked must fail on several tasks.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._playing: dict[Episode, float] = {}
        self._rounds: list[float] = []
        self._tasks: set[str] = set()
        self._shown: set[tuple[Any, ...]] = set()
        self.has_worked = False
        self.last: BaseException | None = None

    def begin(self, episode: Episode) -> None:
        with self._lock:
            self._playing[episode] = time.monotonic()

    def end(self, episode: Episode, error: BaseException | None) -> bool:
        """Whether the agent is broken."""
        with self._lock:
            began = self._playing.pop(episode)
            if error is None:
                if episode._outcome == "finished":
                    self.has_worked, self._rounds, self._tasks, self.last = True, [], set(), None
                return False
            self.last = error
            self._show(episode, error)
            self._tasks.add(json.dumps(episode.task, default=repr, skipkeys=True))
            if not self._rounds or began >= self._rounds[-1]:
                self._rounds.append(time.monotonic())
            # Failing is often quicker than finishing, so those that began with the first get their chance.
            is_open = any(each < self._rounds[0] for each in self._playing.values())
            is_general = not self.has_worked or len(self._tasks) >= FAILED_TASKS
            return len(self._rounds) >= FAILED_ROUNDS and is_general and not is_open

    def _show(self, episode: Episode, error: BaseException) -> None:
        """The traceback is shown once for each place that raises."""
        place = (type(error), *((f.f_code, line) for f, line in traceback.walk_tb(error.__traceback__)))
        trace = None if place in self._shown else error
        self._shown.add(place)
        log.warning("The agent failed in episode %s: %.300r", episode.id, error, exc_info=trace)


class Player:
    """Takes a place before it asks for a claim, so that no claimed episode waits for one."""

    def __init__(self, claims: Claims, concurrency: int, begin: Callable[[Episode], object]) -> None:
        self._claims, self._begin, self._concurrency = claims, begin, concurrency
        self._places = threading.Semaphore(concurrency)
        self._failures = Failures()
        self.ended: futures.Future[BaseException | None] = futures.Future()
        """With what is to be raised."""
        self.ended.set_running_or_notify_cancel()

    def start(self) -> None:
        for _ in range(min(CLAIMERS, self._concurrency)):
            start(self._claim)

    def _claim(self) -> None:
        try:
            while self._places.acquire() and (episode := self._claims.take()):
                self._failures.begin(episode)
                self._begin(episode)
            self._end(None if self._failures.has_worked else self._failures.last)
        except BaseException as error:
            error.__cause__ = error.__cause__ or self._failures.last
            self._end(error)
        finally:
            self._places.release()

    def settle(self, episode: Episode, reward: Any, error: BaseException | None) -> None:
        """Reports what the agent returned or raised."""
        try:
            if error is None and episode._outcome is None:
                error = _finish(episode, reward)
            if error is not None and not isinstance(error, Exception | asyncio.CancelledError):
                self._end(error)  # Such as `sys.exit()`.
            elif error is not None:
                episode.fail(error)
            # The model refuses a claim that was withdrawn, and what the agent raises then is no bug.
            is_bug = error is not None and episode._outcome != "lost"
            if self._failures.end(episode, error if is_bug else None):
                self._end(error)
        except BaseException as problem:
            self._end(problem)
        finally:
            self._places.release()

    def _end(self, error: BaseException | None) -> None:
        with suppress(futures.InvalidStateError):
            self.ended.set_result(error)
        self._claims.stop()

    def close(self) -> None:
        self._end(None)
        self._claims.give_back()
        self._places.release(CLAIMERS)  # A thread cannot be stopped, so an agent may keep its place for long.


def _finish(episode: Episode, reward: Any) -> Exception | None:
    try:
        if reward is None:
            raise CoppiceError("The agent returned no reward, and did not call episode.finish().")
        if inspect.iscoroutine(reward):
            reward.close()
            raise CoppiceError("The agent returned a coroutine. Define it with `async def`, and await that.")
        episode.finish(reward)
    except Unreachable:
        raise
    except Exception as error:
        return error
    return None


def _is_async(agent: Any) -> bool:
    if not callable(agent):
        raise CoppiceError("agent: Give a function that takes an episode.")
    return inspect.iscoroutinefunction(agent) or inspect.iscoroutinefunction(type(agent).__call__)


def _on_threads(claims: Claims, agent: Any, concurrency: int) -> Player:
    def perform(episode: Episode) -> None:
        try:
            reward = context.copy().run(agent, episode)
        except BaseException as error:
            player.settle(episode, None, error)
        else:
            player.settle(episode, reward, None)

    context = contextvars.copy_context()
    player = Player(claims, concurrency, lambda episode: start(lambda: perform(episode)))
    return player


def play(claims: Claims, agent: Agent, concurrency: int) -> None:
    if _is_async(agent):
        return _run_to_end(play_async(claims, agent, concurrency))
    player = _on_threads(claims, agent, concurrency)
    try:
        player.start()
        error = player.ended.result()
    finally:
        player.close()
    if error:
        raise error


async def play_async(claims: Claims, agent: Any, concurrency: int) -> None:
    loop, context = asyncio.get_running_loop(), contextvars.copy_context()
    tasks: set[asyncio.Task[None]] = set()

    async def perform(episode: Episode) -> None:
        lent, reward, error = AsyncEpisode(episode), None, None
        try:
            reward = await agent(lent)
            await lent._settled()
        except BaseException as raised:
            error = raised
        is_ours = isinstance(error, asyncio.CancelledError) and player.ended.done()
        start(lambda: player.settle(episode, reward, KeyboardInterrupt() if is_ours else error))

    def begin(episode: Episode) -> None:
        if not player.ended.done():
            tasks.add(task := loop.create_task(perform(episode)))
            task.add_done_callback(tasks.discard)

    if _is_async(agent):
        player = Player(
            claims, concurrency, lambda each: loop.call_soon_threadsafe(begin, each, context=context)
        )
    else:
        player = _on_threads(claims, agent, concurrency)
    try:
        player.start()
        error = await asyncio.wrap_future(player.ended)
    finally:
        # First, so that an agent which catches its cancellation cannot make a reward of it.
        player.close()
        for task in tasks:
            task.cancel()
        if tasks:
            await asyncio.wait(tasks, timeout=WIND_DOWN_SECONDS)
    if error:
        raise error


def _run_to_end(playing: Coroutine[Any, Any, None]) -> None:
    """A notebook's thread has a running event loop already, so there the agent's gets another thread."""
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        has_loop = False
    else:
        has_loop = True
    if not has_loop:
        return asyncio.run(playing)
    interrupted: futures.Future[None] = futures.Future()

    async def until_interrupted() -> None:
        task = asyncio.ensure_future(playing)
        asyncio.wrap_future(interrupted).add_done_callback(lambda _: task.cancel())
        await task

    done = start(lambda: asyncio.run(until_interrupted()))
    try:
        done.result()
    finally:
        interrupted.cancel()
        futures.wait([done], GIVE_BACK_SECONDS + WIND_DOWN_SECONDS)
