"""The one way to try something again."""

import math
import random
import re
import sys
import time
from collections.abc import Callable, Mapping
from email.utils import parsedate_to_datetime
from typing import Any, TypeVar

import tenacity

F = TypeVar("F", bound=Callable[..., Any])


def retried(
    when: Callable[[Any], object],
    *,
    pause: float | Callable[[Any], float],
    longest_pause: float = 0,
    attempts: int = sys.maxsize,
    seconds: float = math.inf,
    before_pause: Callable[[Any, float], object] = lambda *_: None,
) -> Callable[[F], F]:
    """Calls a function, plain or async, again for as long as `when` holds for its outcome: its result or its error.

    The pause doubles up to `longest_pause`, or is what a function makes of the outcome. Once `attempts` or `seconds`
    are used up, the last outcome stands.
    """

    def outcome(state: Any) -> Any:
        return state.outcome.exception() or state.outcome.result()

    def wait(state: tenacity.RetryCallState) -> float:
        if callable(pause):
            return pause(outcome(state))
        doubled = min(pause * 2.0 ** min(state.attempt_number - 1, 64), longest_pause or pause)
        # Jittered, so that a server which comes back is not met by all at once.
        return doubled * random.uniform(1, 1.25)

    def announce(state: tenacity.RetryCallState) -> Any:
        return before_pause(outcome(state), state.upcoming_sleep)

    return tenacity.retry(  # type: ignore[return-value]
        retry=lambda state: bool(when(outcome(state))),
        wait=wait,
        stop=tenacity.stop_after_attempt(attempts) | tenacity.stop_before_delay(seconds),
        before_sleep=announce,
        retry_error_callback=lambda state: state.outcome.result(),  # type: ignore[union-attr]
    )


def raises(*errors: type[Exception]) -> Callable[[Any], bool]:
    return lambda outcome: isinstance(outcome, errors)


def retry_after(headers: Mapping[str, str]) -> float | None:
    """The seconds that a response asks its client to wait, given as a number or as a date."""
    asked = headers.get("Retry-After", "").strip()
    if re.fullmatch(r"\d{1,9}(\.\d+)?", asked):
        return float(asked)
    try:
        return max(0.0, parsedate_to_datetime(asked).timestamp() - time.time())
    except (ValueError, OverflowError):
        return None
