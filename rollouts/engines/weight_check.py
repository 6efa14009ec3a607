"""Tells whether an engine has really taken new weights, from what it and the learner make of a canary.

The canary is a fixed row of tokens.
There are two signs of old weights. The engine's answer may be nearer to an earlier version's than to this
one's, which shows once the learner has moved further than the engine rounds. In 16 bits that takes many steps,
but there the least real change rounds differently everywhere, so an answer that repeats to the bit gives it away.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from rollouts.engines.weights import Weights
from rollouts.errors import CoppiceError

ROUNDING = {"float32": 2e-3, "float16": 0.1, "bfloat16": 0.5}
"""How far apart two right implementations may be, as a root mean square of logprobs."""
CLEAR_MARGIN = 4
"""An update is told from the weights before it once it is this many times the engine's known error."""
LEAST_ERROR = 2e-6
MUST_CHANGE_A_BIT = 5e-4
"""No arithmetic gives the very same answer once the learner has moved this far."""
KEPT_ANSWERS = 64


class StaleWeights(CoppiceError):
    """An engine does not compute what the learner does."""


class _Earlier(NamedTuple):
    title: str
    canary: Sequence[float]


class WeightCheck:
    """An update that is too small to see through an engine's rounding adds to the next, until they show."""

    def __init__(self, engine: str, tolerance: float) -> None:
        self._engine, self._tolerance = engine, tolerance
        self._base: _Earlier | None = None
        self._confirmed: _Earlier | None = None
        self._answers: dict[tuple[float, ...], _Earlier] = {}
        self._error = LEAST_ERROR

    def note_base(self, found: Sequence[float]) -> None:
        """What the engine gives for the base model, to which a restart would take it back."""
        self._base = _Earlier("the base model", found)

    def check(self, weights: Weights, found: Sequence[float], *, may_round_away: bool = False) -> None:
        """`found` is what the engine gives for the canary, now that it claims to hold `weights`.

        `may_round_away` says that they are known to have arrived, in a narrower format than the learner's.
        Steps smaller than its spacing then rightly leave the engine where it was.
        """
        if (expected := weights.canary) is None:
            return
        tolerance = max(self._tolerance, ROUNDING[weights.rounding])
        if not may_round_away and (
            old := self._repeated(found, expected) or self._nearer(found, expected, tolerance)
        ):
            raise StaleWeights(
                f"{self._engine} did not take the weights of version {weights.version}: it still computes "
                f"those of {old.title}. The run was ended, since it would have trained against a frozen sampler."
            )
        if not (gap := _distance(found, expected)) <= tolerance:
            raise StaleWeights(
                f"{self._engine} disagrees with the learner about version {weights.version}: their logprobs of "
                f"a fixed prompt differ by {gap:.2g}, where rounding explains {tolerance:g}. It holds "
                "another model, or took only part of the update."
            )
        current = _Earlier(f"version {weights.version}", expected)
        if not self._confirmed or self._is_clear(expected, self._confirmed, tolerance):
            self._confirmed, self._error = current, max(LEAST_ERROR, gap)
        self._answers.setdefault(tuple(found), current)
        if len(self._answers) > KEPT_ANSWERS:
            del self._answers[
                list(self._answers)[1]
            ]  # The first stays: an engine is likeliest to be stuck there.

    def _repeated(self, found: Sequence[float], expected: Sequence[float]) -> _Earlier | None:
        earlier = self._answers.get(tuple(found))
        return earlier if earlier and _distance(expected, earlier.canary) >= MUST_CHANGE_A_BIT else None

    def _nearer(self, found: Sequence[float], expected: Sequence[float], tolerance: float) -> _Earlier | None:
        if self._confirmed:  # Before that, the engine's error is unknown.
            for earlier in filter(None, (self._confirmed, self._base)):
                is_nearer = _distance(found, earlier.canary) < _distance(found, expected) / 2
                if is_nearer and self._is_clear(expected, earlier, tolerance):
                    return earlier
        return None

    def _is_clear(self, expected: Sequence[float], earlier: _Earlier, tolerance: float) -> bool:
        return _distance(expected, earlier.canary) >= min(CLEAR_MARGIN * self._error, tolerance)


def _distance(first: Sequence[float], second: Sequence[float]) -> float:
    return math.dist(first, second) / math.sqrt(len(first))
