"""Claims a run's episodes, and keeps those that are held from lapsing."""

import atexit
import threading
import time
import weakref
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import suppress

import httpx

from coppice.connection import Connection, log
from coppice.episode import BRIEF_SECONDS, UNFINISHED, AsyncEpisode, Episode
from coppice.errors import ApiError, CoppiceError
from coppice.threads import in_thread, start

CLAIM_TIMEOUT = httpx.Timeout(60, connect=5)  # The server waits for up to 30 s.
GIVE_BACK_SECONDS = 10
INTERRUPTED = "The agent's program was stopped."
_in_use: "weakref.WeakSet[Claims]" = weakref.WeakSet()


class Claims:
    """Renewals are on a thread, so that they go on at a breakpoint and while an event loop is blocked."""

    def __init__(
        self, connection: Connection, run_id: int, *, renew: bool, at_end: Callable[[], None]
    ) -> None:
        self._connection, self._polls = connection, connection.copy()
        self._run_id, self._renews, self._at_end = run_id, renew, at_end
        self._changed = threading.Condition()
        self._held: dict[Episode, float] = {}
        """With the time at which each is next looked after."""
        self._is_stopped = self._is_tending = False
        _in_use.add(self)

    def take(self, most_held: int | None = None) -> Episode | None:
        """Waits for an episode. None once the run has ended, or after `stop`."""
        with self._changed:
            self._changed.wait_for(lambda: self._is_stopped or not most_held or len(self._held) < most_held)
        path = f"runs/{self._run_id}/claims/"
        while not self._is_stopped:
            try:
                # Safe to repeat: a claim whose answer is lost lapses, and its task is offered again.
                claim = self._polls.request("POST", path, repeatable=True, timeout=CLAIM_TIMEOUT)
            except Exception as error:
                if self._is_stopped:
                    break
                if not (isinstance(error, ApiError) and error.status == httpx.codes.GONE):
                    raise
                claim = False
            if claim is False:
                self._at_end()
                break
            if claim:
                _, gateway, path = claim["base_url"].rpartition("/gateway/")
                if gateway:  # A proxy may hide from the server the address at which it is reached.
                    claim["base_url"] = self._connection.url + gateway + path
                return self._hold(Episode(claim, self._connection, self._forget))
        return None

    def stop(self) -> None:
        """No more are claimed. Those that are held stay so."""
        with self._changed:
            self._is_stopped = True
            self._changed.notify_all()
        self._polls.close()

    def give_back(self, reason: str = INTERRUPTED) -> None:
        """Those for which there is no time are left to lapse."""
        self.stop()
        deadline = time.monotonic() + GIVE_BACK_SECONDS
        with self._changed:
            held = list(self._held)
        # All before any request: Ctrl-C also kills agents' subprocesses, which they might score as failures.
        for episode in [each for each in held if each._abandon()]:
            if time.monotonic() < deadline:
                episode._tell_abandoned(reason)

    def _hold(self, episode: Episode) -> Episode | None:
        with self._changed:
            if not self._is_stopped:
                self._held[episode] = self._due(episode)
                self._changed.notify_all()
                if not self._is_tending:
                    self._is_tending = True
                    start(self._tend)
                return episode
        episode._give_back(INTERRUPTED)
        return None

    def _forget(self, episode: Episode) -> None:
        with self._changed:
            self._held.pop(episode, None)
            self._changed.notify_all()

    def _due(self, episode: Episode) -> float:
        return time.monotonic() + episode.claim_seconds / 4

    def _tend(self) -> None:
        while True:
            with self._changed:
                if not (self._held and self._renews):
                    self._is_tending = False
                    return
                episode, due = min(self._held.items(), key=lambda each: each[1])
                if due > time.monotonic():
                    self._changed.wait(due - time.monotonic())
                    continue
                self._held[episode] = self._due(episode)
            with suppress(CoppiceError):  # It has two more tries before it lapses.
                episode._renew(patient=False, timeout=BRIEF_SECONDS)


@atexit.register
def _give_back_all() -> None:
    for claims in list(_in_use):
        claims.give_back()


class Episodes:
    """What `run.episodes()` gives. `for` yields `Episode`s, and `async for` yields `AsyncEpisode`s."""

    def __init__(self, claims: Callable[[], Claims], concurrency: int) -> None:
        self._claims, self._concurrency = claims, concurrency

    def __iter__(self) -> Iterator[Episode]:
        claims = self._claims()
        try:
            while episode := claims.take(self._concurrency):
                yield episode
                self._move_on(episode)
        finally:
            self._leave(claims)

    async def __aiter__(self) -> AsyncIterator[AsyncEpisode]:
        claims = await in_thread(self._claims)
        try:
            while episode := await in_thread(claims.take, self._concurrency):
                yield (lent := AsyncEpisode(episode))
                if self._concurrency == 1:
                    await lent._settled()
                    await in_thread(self._move_on, episode)
        finally:
            self._leave(claims)

    def __next__(self) -> Episode:
        """One episode outside any loop, to try an agent by hand. It is held until it is finished."""
        claims = self._claims()
        try:
            if episode := claims.take():
                return episode
            raise StopIteration
        finally:
            claims.stop()

    def _move_on(self, episode: Episode) -> None:
        if self._concurrency == 1 and episode._outcome is None:
            log.warning(
                "Episode %s was left unfinished by the loop's body, and is given back. "
                "To hand episodes to tasks or threads, use episodes(concurrency=N) or play().",
                episode.id,
            )
            episode._give_back(UNFINISHED)

    def _leave(self, claims: Claims) -> None:
        if self._concurrency == 1:
            claims.give_back("The agent's loop was left before it finished the episode.")
        claims.stop()
