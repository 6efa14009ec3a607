"""One metric over a run's steps, thinned to what a chart can show without losing a spike."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from django.db.models import FloatField
from django.db.models.fields.json import KT
from django.db.models.functions import Cast

from trainer.metrics.names import STEP_METRICS, Metric
from webapp.runs.models import Run

Values = list[float | None]
HELD_OUT_METRICS = {
    "held_out": Metric("Held-out reward", "On tasks that are never trained on."),
    "held_out_environments": Metric(
        "Held-out reward by environment", "In a run that mixes them.", series=True
    ),
}
METRICS = STEP_METRICS | HELD_OUT_METRICS
DEFAULT_POINTS, MAX_POINTS = 1000, 10_000
LAST_STEP = 2**31 - 1


@dataclass(frozen=True)
class Line:
    name: str
    values: Values
    smoothed: Values
    """A moving average over every step, those that were thinned out included."""


@dataclass(frozen=True)
class Curve:
    metric: str
    count: int
    """How many steps the range has, before thinning."""
    steps: list[int]
    lines: list[Line]
    band: list[Values]
    """The low and high ends of a 95% interval, where there is one."""
    span: float
    """The steps that `smoothed` averages over."""
    absent: float | None
    """The value of a line that a step does not list."""


def curve_of(
    run: Run, metric: str, first: int = 0, last: int = LAST_STEP, points: int = DEFAULT_POINTS
) -> Curve:
    stored = _stored(run, metric, first, last)
    # A stop reason or an error that a step does not list did not occur. A missing mean is unknown.
    absent = None if METRICS[metric].unit == "number" or metric == "environment_flat_share" else 0.0
    rows, steps = list(stored.values()), list(stored)
    band: list[Values] = []
    if METRICS[metric].series:
        mappings = [row[0] for row in rows]
        names = dict.fromkeys(name for mapping in mappings for name in mapping or ())
        columns = {name: [each.get(name, absent) if each else None for each in mappings] for name in names}
    else:
        columns = {"": [row[0] for row in rows]}
        band = [[row[edge] for row in rows] for edge in (1, 2) if metric == "held_out"]
    kept, span = thinned(list(columns.values()), len(steps), points), min(max(len(steps) / 12, 3), 100)

    def pick(values: Sequence[Any]) -> list[Any]:
        return [values[at] for at in kept]

    lines = [Line(name, pick(values), pick(smoothed(values, span))) for name, values in columns.items()]
    return Curve(metric, len(steps), pick(steps), lines, [pick(edge) for edge in band], span, absent)


def _stored(run: Run, metric: str, first: int, last: int) -> dict[int, Sequence[Any]]:
    """By step, in order."""
    records = run.evaluations if metric in HELD_OUT_METRICS else run.steps.filter(step__lte=run.step)
    rows = records.filter(step__range=(first, last)).order_by("step")
    if metric == "held_out_environments":
        return {
            step: [{name: result["reward_mean"] for name, result in (results or {}).items()}]
            for step, results in rows.values_list("step", "metrics__environments")
        }
    columns: list[Any] = [Cast(KT(f"metrics__{metric}"), FloatField())]
    if metric == "held_out":
        columns = ["reward_mean", "reward_low", "reward_high"]
    elif METRICS[metric].series:
        columns = [f"metrics__{metric}"]
    return {row[0]: row[1:] for row in rows.values_list("step", *columns)}


def thinned(columns: Sequence[Values], count: int, points: int) -> Sequence[int]:
    """The positions to keep: both ends, and each column's lowest and highest in each of some even buckets."""
    if count <= points:
        return range(count)
    buckets = max(1, (points - 2) // (2 * max(1, len(columns))))
    kept = {0, count - 1}
    for values in columns:
        for bucket in range(buckets):
            positions = range(bucket * count // buckets, (bucket + 1) * count // buckets)
            if measured := [(value, at) for at in positions if (value := values[at]) is not None]:
                kept |= {min(measured)[1], max(measured)[1]}
    return sorted(kept)


def smoothed(values: Values, span: float) -> Values:
    """An exponential moving average, corrected so that it does not start from 0."""
    mean = weight = 0.0
    means: Values = []
    for value in values:
        if value is not None:
            weight = weight * (1 - 1 / span) + 1
            mean = mean * (1 - 1 / weight) + value / weight
        means.append(None if value is None else mean)
    return means
