"""A rescore's results, summed up. They are there in part while it runs."""

from typing import Any

from django.db.models import Count, F, QuerySet, Sum
from django.db.models.functions import Abs

from webapp.bench.models import UNRANKED, Rescore, RescoredGroup
from webapp.trajectories.models import Rollout

Change = RescoredGroup.Change
SUMS = ("sum_before", "scored_before", "sum_after", "scored_after")
SHOWN_ROLLOUTS = 16


def summary_of(rescore: Rescore) -> dict[str, Any]:
    groups = rescore.groups.order_by()
    counts = dict(groups.exclude(UNRANKED).values_list("change").annotate(Count("id")))
    steps = groups.values("step", "held_out").annotate(**{f"all_{name}": Sum(name) for name in SUMS})
    return {
        "changes": {change: counts.get(change, 0) for change in Change.values},
        "unranked": groups.filter(UNRANKED).count(),
        "deleted_until": rescore.deleted_until(),
        "failures": groups.aggregate(all=Sum("failures"))["all"] or 0,
        "first_failure": groups.filter(failures__gt=0).order_by("id").values_list("error", flat=True).first(),
        "steps": [_means(sums) for sums in steps.order_by("step", "held_out")],
    }


def _means(sums: Any) -> dict[str, Any]:
    means = {
        when: sums[f"all_sum_{when}"] / scored if (scored := sums[f"all_scored_{when}"]) else None
        for when in ("before", "after")
    }
    return {"step": sums["step"], "held_out": sums["held_out"], **means}


def groups_of(rescore: Rescore, change: str, step: int | None) -> QuerySet[RescoredGroup]:
    """Those whose rewards moved most come first."""
    moved = Abs(F("sum_after") - F("sum_before"))
    groups = rescore.groups.filter(change=change).exclude(UNRANKED)
    groups = groups.select_related("group").order_by(moved.desc(), "id")
    return groups if step is None else groups.filter(step=step)


def with_replies(groups: list[RescoredGroup]) -> list[tuple[RescoredGroup, list[dict[str, Any]]]]:
    """Each group with its first rollouts' texts, the newly best first. The text of a deleted one is None."""
    shown = [group.rollouts[:SHOWN_ROLLOUTS] for group in groups]
    ids = [rollout["id"] for rollouts in shown for rollout in rollouts]
    texts = dict(Rollout.objects.filter(pk__in=ids).values_list("id", "completion"))
    return [
        (group, [{**each, "completion": texts.get(each["id"])} for each in sorted(rollouts, key=_newly_best)])
        for group, rollouts in zip(groups, shown, strict=True)
    ]


def _newly_best(rollout: dict[str, Any]) -> tuple[bool, float]:
    return rollout["after"] is None, -(rollout["after"] or 0)
