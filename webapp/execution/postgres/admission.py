"""Opens a run's next groups. The caller holds the run's row, so collectors take turns."""

import functools
import itertools
import math
from collections import Counter

from django.db.models import Count, Max, Q

from rollouts.collection.queue import Ticket
from rollouts.collection.revisits import Play, Revisits
from webapp.bench.models import Fork
from webapp.jobs.models import Status
from webapp.runs.models import Part, Run
from webapp.trajectories.models import GIVEN_BACK, PENDING, Group

MAX_LOSSES = 3
"""A task that was in flight at this many deaths may well be their cause."""


def admit(
    run: Run, limit: int, version: int, revisits: Revisits | None = None, collector: int | None = None
) -> list[Ticket]:
    is_open = Q(status=Group.Status.OPEN)
    counts = run.groups.filter(status__in=PENDING).aggregate(
        pending=Count("id"),
        open=Count("id", filter=is_open),
        own=Count("id", filter=is_open & Q(collector=collector)),
    )
    room = limit - run.step * run.config["groups_per_step"] - counts["pending"]
    if collector and room > 0:
        share = math.ceil((counts["open"] + room) / max(1, collectors_at_work(run)))
        room = min(room, share - counts["own"])
    if room <= 0:
        return []
    shared = {
        "attempt": run.attempt,
        "status": Group.Status.OPEN,
        "version": version,
        "collector_id": collector,
    }
    again, first = _next_draws(run)
    new = (
        revisits.due(first, functools.partial(_latest_plays, run, version))
        if revisits
        else itertools.count(first)
    )
    draws = list(itertools.islice(itertools.chain(again, new), room))
    groups = Group.objects.bulk_create(Group(run=run, draw=draw, **shared) for draw in draws)
    return [Ticket(group.pk, group.draw or 0) for group in groups]


def collectors_at_work(run: Run) -> int:
    return (
        Part.objects.filter(run=run, run_attempt=run.attempt, status=Status.RUNNING)
        .exclude(version=None)
        .count()
    )


def _next_draws(run: Run) -> tuple[list[int], int]:
    """Those that were given back, and the first new one."""
    kept, given_back = run.groups.exclude(status__in=GIVEN_BACK), run.groups.filter(status__in=GIVEN_BACK)
    unplayed = given_back.exclude(draw__in=kept.filter(draw__in=given_back.values("draw")).values("draw"))
    losses: Counter[int] = Counter()
    for draw, status in unplayed.values_list("draw", "status"):
        losses[draw or 0] += status == Group.Status.LOST
    again = sorted(draw for draw, times in losses.items() if times < MAX_LOSSES)
    if len(again) < len(losses):
        run.add_notice(
            f"Tasks that were lost with their collector {MAX_LOSSES} times are passed over for an epoch."
        )
    newest = max([kept.aggregate(newest=Max("draw", default=-1))["newest"], *losses])
    return again, newest + 1 or _first_draw(run)


def _latest_plays(run: Run, version: int, tasks: set[int]) -> list[Play]:
    """Only up to `version`, so that it does not matter how far the learner has got meanwhile."""
    consumed = run.groups.filter(task__in=tasks, step__lte=version)
    latest = consumed.order_by("environment_id", "task", "-draw").distinct("environment_id", "task")
    return [
        Play(draw or 0, status != Group.Status.TRAINED)
        for draw, status in latest.values_list("draw", "status")
    ]


def _first_draw(run: Run) -> int:
    """A fork that has its parent's order of tasks goes on with those that its checkpoint has not seen."""
    fork = Fork.objects.filter(run=run).first()
    if not fork or _order_of(run) != _order_of(parent := fork.checkpoint.run):
        return 0
    seen = parent.groups.exclude(status__in=GIVEN_BACK).filter(step__lte=fork.checkpoint.step)
    return int(seen.aggregate(newest=Max("draw", default=-1))["newest"]) + 1


def _order_of(run: Run) -> list[object]:
    datasets = run.environments.order_by("position").values_list("revision__dataset", "weight")
    # To have been shown a task's demonstration is not to have played it.
    shown = run.is_supervised, run.config["loss"].get("dataset")
    return [run.config["seed"], run.config["shuffle"], shown, *datasets]
