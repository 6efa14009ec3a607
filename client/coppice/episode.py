"""One attempt at a task, which this process has claimed."""

import asyncio
import json
import math
import threading
import traceback
from collections.abc import Awaitable, Callable, Generator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from typing import Any, Self, SupportsFloat

import httpx

from coppice.connection import Connection, log
from coppice.errors import ApiError, CoppiceError
from coppice.records import Json
from coppice.tables import json_value
from coppice.threads import in_thread, start

MAX_ERROR_LENGTH = 2000
BRIEF_SECONDS = 5
UNFINISHED = "The agent left the episode unfinished."


class BaseEpisode:
    def __init__(self, claim: Json) -> None:
        self._claim = claim
        self.id: str = claim["id"]
        self.task: Json = claim["task"]
        """The row, less its hidden columns."""
        self.messages: list[Json] = claim["messages"]
        """The environment's prompt for that row."""
        self.base_url: str = claim["base_url"]
        self.api_key: str = claim["api_key"]
        self.model: str = claim["model"]
        self.environment: str = claim["environment"]
        """Its name, for a run that mixes several."""
        self.seed: int = claim["seed"]
        """The same for all episodes of a group."""
        self.held_out: bool = claim["held_out"]
        """It belongs to an evaluation, and is not trained on."""
        self.claim_seconds: float = claim["claim_seconds"]

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.id}>"


class Episode(BaseEpisode):
    """Call the model at `base_url` with `api_key`, and then `finish`. As a context, it is never left open."""

    def __init__(self, claim: Json, connection: Connection, on_close: Callable[["Episode"], object]) -> None:
        super().__init__(claim)
        self._connection, self._on_close = connection, on_close
        self._reporting = threading.Lock()
        self._outcome: str | None = None
        """`finished`, `failed`, or `lost` where its task is offered again."""

    def finish(
        self,
        reward: SupportsFloat | None = None,
        turn_rewards: Sequence[SupportsFloat | None] | None = None,
        turn_states: Sequence[str | None] | None = None,
        info: Mapping[str, Any] | None = None,
    ) -> bool:
        """False if the claim had lapsed or was withdrawn, as by a pause. Its task is then offered again."""
        body: Json = {"reward": _number(reward, "reward")}  # None leaves it to the environment's rewards.
        if turn_rewards is not None:
            body["turn_rewards"] = [_number(each, "turn_rewards") for each in turn_rewards]
        others = {"turn_states": turn_states, "info": info}
        body |= {field: _plain(value, field) for field, value in others.items() if value is not None}
        return self._report("finished", body)

    def fail(self, error: BaseException | str) -> bool:
        """Reports a fault that is not the model's. The task is tried again, and is never scored 0 for it."""
        text = error if isinstance(error, str) else _described(error)
        text = text.replace("\0", "").encode(errors="replace").decode().strip()
        return self._report("failed", {"error": text[:MAX_ERROR_LENGTH] or "The agent failed."})

    def renew(self) -> bool:
        """Keeps the claim for another `claim_seconds`. False if it is no longer held."""
        return self._renew()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        """An exception goes on, unless the claim was withdrawn, which would explain it."""
        if isinstance(error, Exception) and self._outcome in (None, "lost"):
            return not self.fail(error)
        if self._outcome is None and error is None:
            log.warning("Episode %s was left unfinished, and is given back.", self.id)
        self._give_back(UNFINISHED)
        return False

    def _renew(self, **options: Any) -> bool:
        if self._outcome is None and not self._post("renew", **options):
            with self._reporting:  # A finish that is under way would explain the refusal.
                self._close("lost")
        return self._outcome is None

    def _report(self, outcome: str, body: Json) -> bool:
        with self._reporting:
            if self._outcome is None:
                self._close(outcome if self._post("finish", json=body) else "lost")
            return self._outcome == outcome

    def _give_back(self, reason: str) -> None:
        if self._abandon():
            self._tell_abandoned(reason)

    def _abandon(self) -> bool:
        """From here on it takes no reward. False if it has ended, or its report is under way."""
        if self._outcome or not self._reporting.acquire(blocking=False):
            return False
        was_open = self._outcome is None
        self._close("lost")
        self._reporting.release()
        return was_open

    def _tell_abandoned(self, reason: str) -> None:
        """Tried once and briefly, since the claim would lapse by itself."""
        with suppress(CoppiceError):
            self._post(
                "finish", json={"error": reason, "given_back": True}, patient=False, timeout=BRIEF_SECONDS
            )

    def _close(self, outcome: str) -> None:
        self._outcome = self._outcome or outcome
        self._on_close(self)

    def _post(self, action: str, **options: Any) -> bool:
        try:
            self._connection.send("POST", f"claims/{self.id}/{action}/", repeatable=True, **options)
        except ApiError as error:
            if error.status != httpx.codes.GONE:
                raise
            return False
        return True


class AsyncEpisode(BaseEpisode):
    """As `Episode`, with methods to await. Each starts at once, so that no reward hangs on an `await`."""

    def __init__(self, episode: Episode) -> None:
        super().__init__(episode._claim)
        self._episode = episode
        self._unawaited: list[Future[bool]] = []

    def finish(
        self,
        reward: SupportsFloat | None = None,
        turn_rewards: Sequence[SupportsFloat | None] | None = None,
        turn_states: Sequence[str | None] | None = None,
        info: Mapping[str, Any] | None = None,
    ) -> Awaitable[bool]:
        return self._start(lambda: self._episode.finish(reward, turn_rewards, turn_states, info))

    def fail(self, error: BaseException | str) -> Awaitable[bool]:
        return self._start(lambda: self._episode.fail(error))

    def renew(self) -> Awaitable[bool]:
        return self._start(self._episode.renew)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> bool:
        try:
            await self._settled()
        finally:
            is_explained = await in_thread(self._episode.__exit__, kind, error, trace)
        return is_explained

    def _start(self, work: Callable[[], bool]) -> Awaitable[bool]:
        self._unawaited.append(future := start(work))
        return _Started(future, self._unawaited)

    async def _settled(self) -> None:
        """Waits for what was started and not awaited, and raises what that raised."""
        while self._unawaited:
            await asyncio.wrap_future(self._unawaited.pop())


class _Started:
    def __init__(self, future: Future[bool], unawaited: list[Future[bool]]) -> None:
        self._future, self._unawaited = future, unawaited

    def __await__(self) -> Generator[Any, None, bool]:
        with suppress(ValueError):
            self._unawaited.remove(self._future)
        return asyncio.wrap_future(self._future).__await__()


def _number(value: Any, field: str) -> float | None:
    if value is None:
        return None
    if isinstance(value, str) or not hasattr(value, "__float__") or not math.isfinite(value):
        raise CoppiceError(f"{field}: Give a finite number, not {value!r:.80}.")
    return float(value)


def _plain(value: Any, field: str) -> Any:
    try:
        return json.loads(json.dumps(value, default=json_value, allow_nan=False))
    except (TypeError, ValueError) as error:
        raise CoppiceError(f"{field}: {error}") from None


def _described(error: BaseException) -> str:
    """The run counts faults by their first lines."""
    cause = f"{type(error).__name__}: {error}".partition("\n")[0][: MAX_ERROR_LENGTH // 10]
    return f"{cause}\n{''.join(traceback.format_exception(error))[len(cause) + 1 - MAX_ERROR_LENGTH :]}"
