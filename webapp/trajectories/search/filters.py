"""What a search can ask for. Pages, REST routes and exports all take these query parameters."""

from typing import Any, get_args

import django_filters
from django import forms
from django.db.models import Exists, OuterRef, Q, QuerySet
from drf_spectacular.utils import extend_schema_field

from rollouts.types import StopReason
from webapp.api.filters import WholeNumber
from webapp.trajectories.models import Group, Rollout, RolloutImage

MAX_TERM = 500
SPLITS = [("training", "Training"), ("evaluation", "Evaluations")]
TRUTHS = {"true": True, "1": True, "false": False, "0": False, "": None}
STOP_REASONS = [(reason, reason) for reason in get_args(StopReason)]


def _term(meaning: str) -> django_filters.CharFilter:
    return django_filters.CharFilter(
        method="left_to_search", max_length=MAX_TERM, strip=False, help_text=meaning
    )


@extend_schema_field(float)
class Bound(django_filters.Filter):
    """A finite float. django-filter's own number is a decimal, which may be past a float's range."""

    field_class = forms.FloatField


class _TruthField(forms.CharField):
    def to_python(self, value: Any) -> Any:
        text = (super().to_python(value) or "").lower()
        if text not in TRUTHS:
            raise forms.ValidationError("Give true or false.")
        return TRUTHS[text]


@extend_schema_field(bool)
class Truth(django_filters.Filter):
    """django-filter's own ignores a misspelt value, so that a search would match more than was meant."""

    field_class = _TruthField


class RolloutFilters(django_filters.FilterSet):
    text = _term("Is in what the model wrote, or in the rollout's error or crashes. Case is ignored.")
    pattern = _term("A regular expression that matches there. Case is ignored.")
    conversation = _term("Is anywhere in the scored conversation, prompts and tool results included.")
    tool = django_filters.CharFilter(
        method="called", max_length=MAX_TERM, help_text="The name of a tool that it called."
    )
    image = django_filters.CharFilter(
        method="shown", max_length=64, help_text="The hash of an image in it, or the hash's beginning."
    )
    stop_reason = django_filters.ChoiceFilter(choices=STOP_REASONS)
    reward_min = Bound("reward", "gte")
    reward_max = Bound("reward", "lte")
    advantage_min = Bound("advantage", "gte")
    advantage_max = Bound("advantage", "lte")
    unscored = django_filters.BooleanFilter("reward", "isnull")
    best = Truth(
        method="is_best", help_text="Has its group's highest reward. Of several that tie, only the first."
    )
    status = django_filters.ChoiceFilter(
        "group__status", choices=Group.Status.choices, help_text="Its group's."
    )
    step = WholeNumber("group__step", help_text="What this step consumed, flat and unscored rollouts too.")
    step_min = WholeNumber("group__step", "gte")
    step_max = WholeNumber("group__step", "lte")
    eval_step = WholeNumber("group__evaluation__step", help_text="The evaluation after this step.")
    split = django_filters.ChoiceFilter(method="in_split", choices=SPLITS)
    group = WholeNumber()
    environment = WholeNumber("group__environment__revision__environment")
    position = WholeNumber("group__environment__position", help_text="Its environment's place in the run.")
    task = WholeNumber("group__task")

    def left_to_search(self, rollouts: QuerySet[Rollout], *_: Any) -> QuerySet[Rollout]:
        """Reading text takes time, so `Search` does it piece by piece."""
        return rollouts

    def called(self, rollouts: QuerySet[Rollout], _: str, tool: str) -> QuerySet[Rollout]:
        return rollouts.filter(tools__contains=[tool])

    def shown(self, rollouts: QuerySet[Rollout], _: str, sha256: str) -> QuerySet[Rollout]:
        # A range, which the index of hashes serves.
        start, uses = sha256.lower(), RolloutImage.objects.values("rollout")
        return rollouts.filter(
            pk__in=uses.filter(image__sha256__range=(start.ljust(64, "0"), start.ljust(64, "f")))
        )

    def is_best(self, rollouts: QuerySet[Rollout], _: str, wanted: bool) -> QuerySet[Rollout]:
        ahead = Q(reward__gt=OuterRef("reward")) | Q(reward=OuterRef("reward"), index__lt=OuterRef("index"))
        best = Q(reward__isnull=False) & ~Exists(Rollout.objects.filter(ahead, group=OuterRef("group")))
        return rollouts.filter(best if wanted else ~best)

    def in_split(self, rollouts: QuerySet[Rollout], _: str, split: str) -> QuerySet[Rollout]:
        return rollouts.filter(group__evaluation__isnull=split == "training")


class AllRolloutFilters(RolloutFilters):
    run = WholeNumber()
