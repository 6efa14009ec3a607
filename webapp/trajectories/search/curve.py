"""A search as a curve over a run: when did this begin, and was it rewarded?"""

import math
import random
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from django.db.models import Count, ExpressionWrapper, Q, QuerySet, Sum
from django.db.models.fields import BooleanField, IntegerField
from django.db.models.functions import Coalesce

from webapp.runs.models import Run
from webapp.trajectories.groups import deleted_through
from webapp.trajectories.models import Rollout
from webapp.trajectories.search.filters import AllRolloutFilters
from webapp.trajectories.search.limits import limited, next_size
from webapp.trajectories.search.query import Search

SECONDS, MAX_SECONDS, MAX_POINTS, MAX_SAMPLED_POINTS = 1.4, 60.0, 200, 30
FIRST_BATCH, LARGEST_BATCH = 8, 2000
IGNORED = ("step", "step_min", "step_max", "eval_step", "split", "group")
"""A curve spans the run, whichever part of it the list shows."""
POPULATION = ("environment", "position", "task")
"""These narrow what the matches are a share of."""
SUMS = {
    "rollouts": Count("id"),
    "scored": Count("reward"),
    "reward_sum": Sum("reward", default=0),
    "advantaged": Count("advantage"),
    "advantage_sum": Sum("advantage", default=0),
}

Place = tuple[bool, int]
"""Whether it is an evaluation, and the step."""


class Tally:
    def __init__(self) -> None:
        self._sums: defaultdict[Place, Counter[str]] = defaultdict(Counter)

    def add(self, rollouts: QuerySet[Rollout]) -> None:
        # An evaluation's groups have its step as their version.
        places = rollouts.values(
            held_out=ExpressionWrapper(Q(group__evaluation__isnull=False), BooleanField()),
            at=Coalesce("group__step", "group__version", output_field=IntegerField()),
        )
        row: Any
        for row in places.annotate(**SUMS):
            self._sums[row.pop("held_out"), row.pop("at")].update(row)

    def steps(self, held_out: bool) -> list[int]:
        return sorted(step for kind, step in self._sums if kind == held_out)

    def over(self, held_out: bool, steps: Iterable[int]) -> Counter[str]:
        total: Counter[str] = Counter()
        for step in steps:
            total.update(self._sums.get((held_out, step)))
        return total


def curve_of(run: Run, parameters: Mapping[str, Any], seconds: float = SECONDS) -> dict[str, Any]:
    """Where reading all the text would take over `seconds`, it is of a random sample of the groups."""
    deadline = time.monotonic() + seconds
    given = {name: parameters[name] for name in AllRolloutFilters.base_filters if name in parameters}
    search = Search({name: value for name, value in given.items() if name not in IGNORED}, run.pk)
    population = Search({name: parameters[name] for name in POPULATION if name in parameters}, run.pk)
    everything, matches, examined = Tally(), Tally(), 1.0
    # Not what is stored meanwhile: both tallies must be of the same rollouts.
    evaluations = list(run.evaluations.values_list("id", flat=True))
    placed = run.groups.filter(Q(step__lte=run.step) | Q(evaluation__in=evaluations))
    if search.needs_only_indexes or search.few_with_pattern is not None:
        is_placed = Q(group__run=run) & (Q(group__step__lte=run.step) | Q(group__evaluation__in=evaluations))
        with limited():
            everything.add(population.filtered.filter(is_placed))
        found = search.filtered.filter(is_placed)
        if search.pattern:
            found = search.read(found.filter(pk__in=search.few_with_pattern or []))
        elif search.text:
            found = found.filter(pk__in=search.indexed())
        with limited(by_index=search.reads_text):
            matches.add(found)
    else:
        for groups, share in _batches(list(placed.order_by("id").values_list("id", flat=True)), deadline):
            with limited():
                everything.add(population.filtered.filter(group__in=groups))
                matches.add(search.read(search.filtered.filter(group__in=groups)))
            examined = share
    # Points of a few rollouts each would show only the sampling.
    points = MAX_POINTS if examined == 1 else MAX_SAMPLED_POINTS
    return {
        "examined": examined,
        "deleted_through": deleted_through(run.pk),
        "training": _series(everything, matches, points, held_out=False),
        "evaluation": _series(everything, matches, points, held_out=True),
    }


def _batches(groups: list[int], deadline: float) -> Iterator[tuple[list[int], float]]:
    """Each with the share of all groups that has been given so far."""
    random.Random(0).shuffle(groups)
    done, size = 0, FIRST_BATCH
    while batch := groups[done : done + size]:
        began, done = time.monotonic(), done + len(batch)
        yield sorted(batch), done / len(groups)
        if (now := time.monotonic()) > deadline:
            return
        size = next_size(size, now - began, deadline - now, LARGEST_BATCH)


def _series(everything: Tally, matches: Tally, points: int, *, held_out: bool) -> dict[str, Any]:
    def summary(steps: list[int]) -> dict[str, Any]:
        whole, found = everything.over(held_out, steps), matches.over(held_out, steps)
        return {
            "rollouts": whole["rollouts"],
            "matches": found["rollouts"],
            "share": _mean(found["rollouts"], whole["rollouts"]),
            "advantage_mean": _mean(found["advantage_sum"], found["advantaged"]),
            "reward_mean": _mean(found["reward_sum"], found["scored"]),
            "others_reward_mean": _mean(
                whole["reward_sum"] - found["reward_sum"], whole["scored"] - found["scored"]
            ),
        }

    steps = everything.steps(held_out)
    width = math.ceil(len(steps) / points) or 1
    spans = (steps[start : start + width] for start in range(0, len(steps), width))
    return {
        **summary(steps),
        "first_step": min(matches.steps(held_out), default=None),
        "points": [{"step": span[0], "last_step": span[-1], **summary(span)} for span in spans],
    }


def _mean(total: float, count: int) -> float | None:
    return total / count if count and math.isfinite(total) else None
