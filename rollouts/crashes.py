"""Crashes of agents, verifiers and tools that leave a rollout scored, and so would pass for a weak model."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from rollouts.sandbox.running import Result
from rollouts.types import Rollout

COMMON_SHARE = 0.3
"""Of rollouts. A cause that is rarer is taken for the model's own mistake."""
MAX_CAUSES = 10
MAX_CAUSE_CHARS = 80
# Python's last traceback, or what Node.js prints above its stack.
_EXCEPTION = re.compile(
    r'^  File ".*\n(?: .*\n)*((?:\w+\.)*(\w+)(?::.*)?)$|^((\w*Error)\b.*)\n +at ', re.MULTILINE
)
_noted: ContextVar[dict[str, str]] = ContextVar("crashes")


@contextmanager
def noting_crashes() -> Iterator[dict[str, str]]:
    """Of one rollout: the first message of each cause."""
    crashes: dict[str, str] = {}
    token = _noted.set(crashes)
    try:
        yield crashes
    finally:
        _noted.reset(token)


def note_crash(who: str, kind: str, message: str) -> None:
    """`kind` must not vary with the task, since crashes are counted by it."""
    if len(crashes := _noted.get({})) < MAX_CAUSES:
        crashes.setdefault(f"{who}: {kind}"[:MAX_CAUSE_CHARS], message)


def crash_counts(rollouts: Iterable[Rollout]) -> Counter[str]:
    return Counter(cause for rollout in rollouts for cause in rollout.crashes)


def note_agents_end(result: Result) -> None:
    if result.exit_code:
        kind, message = _exception_in(result.stderr) or (f"exit code {result.exit_code}", _last_line(result))
        note_crash("agent", kind, message)
    elif result.limit and not result.timed_out:  # Running out of time has a stop reason of its own.
        note_crash("agent", f"{result.limit} limit", _last_line(result))


def note_verifiers_end(result: Result) -> None:
    """It may give its verdict by an exit code, or by a failed assertion."""
    if result.exit_code and (raised := _exception_in(result.stderr)):
        if raised[0] != "AssertionError":
            note_crash("verifier", *raised)
    elif result.limit or (result.exit_code or 0) < 0:
        kind = f"{result.limit} limit" if result.limit else f"exit code {result.exit_code}"
        note_crash("verifier", kind, _last_line(result))


def _exception_in(output: str) -> tuple[str, str] | None:
    found = _EXCEPTION.findall(output)
    return (found[-1][1] or found[-1][3], found[-1][0] or found[-1][2]) if found else None


def _last_line(result: Result) -> str:
    return (result.stderr.strip() or result.stdout.strip()).rpartition("\n")[2]
