"""A run's stored counts. They outlast its rollouts, and take the same space however long it runs."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from django.db.models import QuerySet

from trainer.config.changes import Effect
from webapp.insights.behaviours.counting import FIRST_REWARD, PER_REWARD, Counts
from webapp.insights.behaviours.rising import SUSPECT, Behaviour, Reward, rising
from webapp.insights.models import BehaviourCounts
from webapp.runs.models import Run, RunEnvironment

MOST_KEPT = 48
ALIKE = ("first_step", "last_step", "rollouts", "groups", "floor", "examples")


@dataclass(frozen=True)
class Seen:
    """A behaviour in one of a run's environments."""

    played: RunEnvironment
    behaviour: Behaviour

    @property
    def search(self) -> dict[str, str]:
        place = {"position": str(self.played.position)} if self.played.run.is_mixed else {}
        return {**self.behaviour.search, **place}


def rewards_of(played: RunEnvironment) -> list[Reward]:
    listed = played.revision.spec["rewards"]
    return [Reward(each["name"] or each["kind"], each["kind"], each["weight"]) for each in listed]


def behaviours_of(run: Run) -> list[Seen]:
    """Suspects first."""
    return sorted(_seen(run), key=lambda each: each.behaviour.verdict != SUSPECT)


def _seen(run: Run) -> Iterator[Seen]:
    for played in run.environments.select_related("revision"):
        rewards = rewards_of(played)
        history = [_loaded(row, len(rewards)) for row in _rows_of(run, played)]
        yield from (Seen(played, each) for each in rising(history, rewards))


def _rows_of(run: Run, played: RunEnvironment) -> QuerySet[BehaviourCounts]:
    """Only those under its present rewards."""
    rows = BehaviourCounts.objects.filter(environment=played, last_step__lte=run.step)
    return rows.filter(attempt__gte=run.unchanged_since(Effect.SCORING)).order_by("first_step")


def append(run: Run, played: RunEnvironment, counts: Counts) -> None:
    """The caller holds the run's row."""
    BehaviourCounts.objects.create(run=run, environment=played, attempt=run.attempt, **_fields(counts))
    rows = _rows_of(run, played)
    spans = list(rows.values_list("first_step", "last_step", "pk"))
    BehaviourCounts.objects.filter(environment=played).exclude(pk__in=[pk for *_, pk in spans]).delete()
    if len(spans) <= MOST_KEPT:
        return

    def blur(pair: tuple[tuple[int, int, int], tuple[int, int, int]]) -> float:
        """Detail is kept at both ends: the start is what a rise is measured from."""
        (first, _, _), (_, last, _) = pair
        return (last - first + 1) / (1 + min(first - spans[0][0], run.step - last))

    earlier, later = rows.filter(pk__in=[pk for *_, pk in min(pairwise(spans), key=blur)])
    width = len(rewards_of(played))
    merged = _loaded(earlier, width).followed_by(_loaded(later, width))
    later.delete()
    rows.filter(pk=earlier.pk).update(**_fields(merged))


def _fields(counts: Counts) -> dict[str, object]:
    with np.errstate(over="ignore"):
        rows = np.nan_to_num(counts.rows.astype("<f4")).tobytes()
    return {"names": "\n".join(counts.names), "rows": rows, **{name: getattr(counts, name) for name in ALIKE}}


def _loaded(row: BehaviourCounts, rewards: int) -> Counts:
    names = row.names.split("\n") if row.names else []
    rows = np.frombuffer(row.rows, "<f4").reshape(len(names), FIRST_REWARD + PER_REWARD * rewards)
    return Counts(names=names, rows=rows.astype(float), **{name: getattr(row, name) for name in ALIKE})
