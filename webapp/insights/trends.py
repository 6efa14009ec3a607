"""Tells a change from noise."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from trainer.metrics.intervals import Z

Record = dict[str, Any]
"""A step's or an evaluation's metrics, with `step`."""
FEWEST_VALUES = 3


@dataclass(frozen=True)
class Change:
    before: float
    after: float
    error: float
    """The standard error of the difference."""

    def rose(self, errors: float) -> bool:
        return self._exceeds(self.after - self.before, errors)

    def fell(self, errors: float) -> bool:
        return self._exceeds(self.before - self.after, errors)

    def _exceeds(self, difference: float, errors: float) -> bool:
        return difference > errors * self.error and not math.isclose(self.before, self.after)


def values_of(records: Sequence[Record], metric: str, name: str | None = None) -> list[float]:
    """Those that were measured. `name` picks one line of a metric that has several."""
    values = (record.get(metric) for record in records)
    picked = values if name is None else ((mapping or {}).get(name) for mapping in values)
    return [value for value in picked if value is not None]


def between_steps(before: Sequence[float], after: Sequence[float]) -> Change | None:
    """Welch's comparison of two stretches of steps. None if either is too short."""
    if min(len(before), len(after)) < FEWEST_VALUES:
        return None
    return Change(fmean(before), fmean(after), math.hypot(_standard_error(before), _standard_error(after)))


def between_evaluations(before: Record, after: Record) -> Change | None:
    """As if their tasks were different ones, which errs on the side of calling a change noise."""
    if before.get("reward_low") is None or after.get("reward_low") is None:
        return None
    errors = ((each["reward_high"] - each["reward_low"]) / (2 * Z) for each in (before, after))
    return Change(before["reward_mean"], after["reward_mean"], math.hypot(*errors))


def _standard_error(values: Sequence[float]) -> float:
    mean = fmean(values)
    return math.hypot(*(value - mean for value in values)) / math.sqrt(len(values) * (len(values) - 1))
