"""Accounts for every rollout that a run has begun.

What was begun is counted from the groups that were admitted, and what became of it mostly from the learner's
own records. The two are kept apart, so that they balance only if nothing has gone missing.
"""

from collections import Counter
from dataclasses import dataclass
from typing import Any

from django.db.models import BigIntegerField, Case, F, Func, Subquery, When

from rollouts import types
from trainer.store.base import StepRecord
from webapp.insights.models import Tally
from webapp.runs.models import Run
from webapp.trajectories.models import GIVEN_BACK, PENDING, Group, Rollout

FATES = {
    "trained": ("Trained", "In the loss of a step, and sampled by the weights that it updated."),
    "stale": ("Trained, stale", "In the loss too, but sampled by older weights, within `max_staleness`."),
    "flat": ("Flat", "Its group's rewards were all equal, so it had no advantage."),
    "replaced": ("Replaced", "Flat, and its group's place was refilled with another task."),
    "unscored": ("Unscored", "Its environment or a reward failed, or no reward applied."),
    "left_out": (
        "Left out",
        "Scored, but a setting such as `drop_truncated` kept it out of the loss.",
    ),
    "pending": ("Pending", "Being played, or waiting for the learner."),
    "dropped": ("Dropped", "Left over when the run was interrupted or ended."),
    "lost": ("Lost", "Its collector ended before its group did."),
    "superseded": ("Superseded", "Undone when the run resumed from a checkpoint. Its task was played again."),
    "evaluated": ("Evaluated", "Part of a finished evaluation."),
}
TALLIED = ("trained", "stale", "flat", "replaced", "unscored", "left_out")


@dataclass(frozen=True)
class Entry:
    fate: str
    title: str
    meaning: str
    rollouts: int
    share: float
    share_before: float
    """That of the entries before it, which is where its piece of a bar begins."""


@dataclass(frozen=True)
class Ledger:
    begun: int
    entries: list[Entry]
    unaccounted: int
    """0 where it balances."""


def tally_step(run: Run, record: StepRecord) -> Counter[str]:
    """Returns what it added. The caller holds the run's row."""
    fates = Counter(_fate(each, group, record) for group in record.groups for each in group.rollouts)
    if run.is_supervised:  # No demonstration has a reward, so that is not why one goes untrained.
        fates["left_out"] += fates.pop("unscored", 0)
    for rollout in (each for group in record.replaced for each in group.rollouts):
        fates["unscored" if rollout.reward is None else "replaced"] += 1
    added = {fate: F(fate) + fates[fate] for fate in TALLIED}
    if not Tally.objects.filter(run=run).update(**added):
        Tally.objects.create(run=run, **fates)
    return fates


def _fate(rollout: types.Rollout, group: types.Group, record: StepRecord) -> str:
    is_flat = group.id in record.flat
    versions = [min(call.versions) for call in rollout.calls if call.trained and call.versions]
    if versions and not is_flat:  # Distillation trains unscored rollouts too.
        return "stale" if min(versions) < record.step - 1 else "trained"
    if rollout.reward is None:
        return "unscored"
    return "flat" if is_flat else "left_out"


def ledger_of(run: Run) -> Ledger:
    counts = _counts(run)
    fates = Counter({fate: counts[fate] for fate in TALLIED})
    for fate in ("pending", *GIVEN_BACK):
        fates[fate] = counts[fate]
    fates["evaluated"] = counts["evaluated_groups"] * run.config["eval"]["samples"]
    fates["replaced"] += counts["untallied"] - counts["untallied_unscored"]
    fates["unscored"] += counts["untallied_unscored"]
    begun = counts["admitted"] + fates["evaluated"]
    entries, before = [], 0.0
    for fate, (title, meaning) in FATES.items():
        entries.append(Entry(fate, title, meaning, fates[fate], fates[fate] / (begun or 1), before))
        before += entries[-1].share
    return Ledger(begun, entries, begun - fates.total())


def _counts(run: Run) -> dict[str, int]:
    """In one statement, so that a step which is stored meanwhile is in every count or in none."""
    status, groups = Group.Status, Group.objects.filter(run=run)
    # A replaced group is tallied with its step, which has yet to come, or never will after a stop.
    untallied = groups.filter(status=status.REPLACED, step=None)
    in_groups = {
        "admitted": groups.exclude(status=status.EVALUATED),
        "pending": groups.filter(status__in=PENDING),
        **{fate: groups.filter(status=fate) for fate in GIVEN_BACK},
        "untallied": untallied,
    }
    counted = {
        "evaluated_groups": groups.filter(status=status.EVALUATED),
        "untallied_unscored": Rollout.objects.filter(group__in=untallied, reward=None),
    }
    count = Func(template="COUNT(*)", output_field=BigIntegerField())
    columns = {name: Subquery(rows.values(count=count)) for name, rows in counted.items()}
    rollouts = Func(_group_size(run), function="SUM", output_field=BigIntegerField())
    columns |= {name: Subquery(rows.values(count=rollouts)) for name, rows in in_groups.items()}
    columns |= {fate: Subquery(Tally.objects.filter(run=run).values(fate)) for fate in TALLIED}
    found: dict[str, Any] = dict(Run.objects.values(**columns).get(pk=run.pk))
    return {name: value or 0 for name, value in found.items()}


def _group_size(run: Run) -> Case:
    """As it was when a group was admitted."""
    resized = (each for each in run.changes.all() if "group_size" in each.settings)
    earlier = (When(attempt__lt=each.attempt, then=each.settings["group_size"]["old"]) for each in resized)
    return Case(*earlier, default=run.config.get("group_size", 0))
