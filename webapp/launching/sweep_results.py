"""A sweep's results: for each variant, the mean and the standard deviation over its seeds."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from django.db.models import F, FloatField, Max, Q, Subquery
from django.db.models.fields.json import KT
from django.db.models.functions import Cast, Mod
from django.db.models.lookups import Exact

from trainer.metrics.names import STEP_METRICS, Metric
from webapp.jobs.models import Status
from webapp.launching.models import Sweep, SweepMember
from webapp.launching.sweeps import without_seed
from webapp.run_files.grids import Point, describe
from webapp.runs.listing import RESULTS, steps_so_far
from webapp.runs.models import Evaluation, Step

HELD_OUT = "held_out"
METRICS = {HELD_OUT: Metric("Held-out reward", "On tasks that are never trained on.")}
METRICS |= {name: metric for name, metric in STEP_METRICS.items() if not metric.series}
MAX_POINTS = 300
FIGURES = ("held_out", "best_held_out", "reward")


@dataclass(frozen=True)
class Spread:
    mean: float
    std: float | None
    """The sample's standard deviation. One run has none."""
    count: int


@dataclass(frozen=True)
class Variant:
    number: int
    name: str
    settings: Point
    runs: list[int]
    counted: list[int]
    """Its runs that succeeded, or until one has, all of them as far as they have come."""
    final: bool
    """Whether all its runs have ended, and the figures are of some that succeeded."""
    held_out: Spread | None
    best_held_out: Spread | None
    reward: Spread | None


def spread_of(values: Sequence[float | None]) -> Spread | None:
    if not (known := [value for value in values if value is not None]):
        return None
    count = len(known)
    mean = math.fsum(value / count for value in known)
    # Unlike a sum of squares, `hypot` does not overflow on a run that has diverged.
    std = math.hypot(*(value - mean for value in known)) / math.sqrt(count - 1) if count > 1 else None
    return Spread(mean, std, count)


def variants_of(sweep: Sweep) -> list[Variant]:
    """A run that failed or was stopped half-way would drag the mean of those that went all the way."""
    rewards = steps_so_far().annotate(reward=_value("reward_mean")).exclude(reward=None)
    runs = sweep.runs.only("status").annotate(
        held_out=RESULTS["last_held_out_reward"],
        best_held_out=RESULTS["best_held_out_reward"],
        reward=Subquery(rewards.values("reward")[:1]),
    )
    by_id, variants = {run.pk: run for run in runs}, []
    for number, members in _members(sweep).items():
        if not (own := [by_id[each.run_id] for each in members if each.run_id in by_id]):
            continue
        succeeded = [run for run in own if run.status == Status.SUCCEEDED]
        counted, settings = succeeded or own, without_seed(members[0].settings)
        last, best, reward = (spread_of([getattr(run, name) for run in counted]) for name in FIGURES)
        ids = [run.pk for run in own], [run.pk for run in counted]
        is_final = bool(succeeded) and all(run.has_ended for run in own)
        variants.append(Variant(number, _name(members), settings, *ids, is_final, last, best, reward))
    return variants


def curves_of(sweep: Sweep, metric: str) -> list[dict[str, Any]]:
    """For each variant: at each step, the spread over those of its runs that have a value there."""
    members = _members(sweep)
    variant_of = {each.run_id: number for number, own in members.items() for each in own}
    rows: Any = Evaluation.objects if metric == HELD_OUT else Step.objects.filter(step__lte=F("run__step"))
    rows = rows.filter(run__in=list(variant_of))
    last = rows.aggregate(last=Max("step", default=0))["last"]
    if metric != HELD_OUT and (stride := math.ceil(last / MAX_POINTS)) > 1:
        # The same steps of every run, or a point would be the mean of only some.
        ends = sweep.runs.filter(status=Status.SUCCEEDED).values("step")
        rows = rows.filter(Exact(Mod("step", stride), 0) | Q(step=1) | Q(step__in=ends))
    values: dict[int, dict[int, list[float]]] = {number: defaultdict(list) for number in members}
    column = "reward_mean" if metric == HELD_OUT else _value(metric)
    for run, step, value in rows.order_by("step").values_list("run", "step", column):
        if value is not None:
            values[variant_of[run]][step].append(value)
    curves = []
    for number, by_step in values.items():
        spreads = [spread_of(each) for each in by_step.values()]
        columns = {name: [getattr(each, name) for each in spreads] for name in ("mean", "std", "count")}
        curves.append({"variant": number, "name": _name(members[number]), "steps": list(by_step), **columns})
    return curves


def _value(metric: str) -> Cast:
    return Cast(KT(f"metrics__{metric}"), FloatField())


def _members(sweep: Sweep) -> dict[int, list[SweepMember]]:
    by_variant = defaultdict(list)
    for member in sorted(sweep.members.all(), key=lambda each: each.variant):
        by_variant[member.variant].append(member)
    return by_variant


def _name(members: list[SweepMember]) -> str:
    return describe(without_seed(members[0].settings)) or "All seeds"
