"""Runs as the tables of runs show them, without a query for each."""

from typing import Any

from django import forms
from django.contrib.postgres.expressions import ArraySubquery
from django.db.models import (
    Case,
    FloatField,
    Func,
    IntegerField,
    OuterRef,
    Prefetch,
    Q,
    QuerySet,
    Subquery,
    TextField,
    Value,
    When,
)
from django.db.models.fields.json import KT
from django.db.models.functions import Cast
from django.db.models.lookups import Exact

from trainer.config.changes import Effect
from webapp.environments.models import Environment
from webapp.jobs.models import Status
from webapp.runs.models import Change, Evaluation, Run, RunEnvironment, Step

TREND_STEPS = 60
LAST_STEP = 2**31 - 1


def with_environments(runs: QuerySet[Run]) -> QuerySet[Run]:
    pinned = RunEnvironment.objects.select_related("revision", "dataset", "eval_dataset")
    return runs.prefetch_related(Prefetch("environments", pinned.defer("revision__spec")))


def steps_so_far() -> QuerySet[Step]:
    """For a subquery: the run's, latest first."""
    return Step.objects.filter(run=OuterRef("pk"), step__lte=OuterRef("step")).order_by("-step")


def evaluations_so_far() -> QuerySet[Evaluation]:
    """A run that evaluates a checkpoint stays at step 0, while its result bears the checkpoint's step."""
    only_evaluates = Exact(Value(Run.Kind.EVALUATION.value), OuterRef("kind"))
    # One bound, which the index on run and step can take, as it cannot take an OR.
    last = Case(When(only_evaluates, then=LAST_STEP), default=OuterRef("step"), output_field=IntegerField())
    return Evaluation.objects.filter(run=OuterRef("pk"), step__lte=last)


def _metric(name: str) -> QuerySet[Any]:
    return steps_so_far().values(value=Cast(KT(f"metrics__{name}"), FloatField()))


def latest_metric(name: str) -> Subquery:
    return Subquery(_metric(name)[:1])


def _results() -> dict[str, Subquery]:
    """The best is among those that the latest reward has scored, since another's scores cannot be compared."""
    scored = evaluations_so_far().exclude(reward_mean=None)
    later = Change.objects.filter(run=OuterRef("run"), effect=Effect.SCORING, attempt__gt=OuterRef("attempt"))
    outdated_in = Subquery(later.values("attempt")[:1])
    ranked = {
        "last": scored.order_by("-step"),
        "best": scored.order_by(outdated_in.desc(nulls_first=True), "-reward_mean", "-step"),
    }
    return {
        f"{which}_held_out_{name}": Subquery(evaluations.values(column)[:1])
        for which, evaluations in ranked.items()
        for name, column in (("reward", "reward_mean"), ("step", "step"))
    }


RESULTS = _results()


def with_results(runs: QuerySet[Run]) -> QuerySet[Run]:
    """They are read from the evaluations, so a rollback needs to do nothing about them."""
    return runs.annotate(**RESULTS)


def listed_runs() -> QuerySet[Run]:
    """Newest first, each with `recent_rewards` (latest first), `train_seconds` and the `RESULTS`."""
    return (
        with_results(with_environments(Run.objects.all()))
        .annotate(
            recent_rewards=ArraySubquery(_metric("reward_mean")[:TREND_STEPS]),
            train_seconds=latest_metric("train_seconds"),
        )
        .order_by("-id")
    )


def matching(runs: QuerySet[Run], words: str) -> QuerySet[Run]:
    """Those that have every word in their name or notes, or in their model's or an environment's name."""
    # Settings are stored as text, which may hold what jsonb refuses.
    model = Func("config", Value('"model":"([^"]*)"'), function="substring", output_field=TextField())
    runs = runs.alias(model_name=model)
    for word in words.split():
        in_environment = RunEnvironment.objects.filter(name__icontains=word).values("run")
        own = Q(name__icontains=word) | Q(notes__icontains=word) | Q(model_name__icontains=word)
        runs = runs.filter(own | Q(pk__in=in_environment))
    return runs


class RunSearch(forms.Form):
    """The filters above the list of runs."""

    search = forms.CharField(required=False, max_length=200)
    status = forms.ChoiceField(required=False, choices=[("", "Any status"), *Status.choices])
    kind = forms.ChoiceField(required=False, choices=[("", "Any kind"), *Run.Kind.choices])
    environment = forms.ModelChoiceField(
        Environment.objects.order_by("name"), required=False, empty_label="Any environment"
    )
    sweep = forms.IntegerField(required=False, min_value=0, max_value=2**63 - 1)

    def narrow(self, runs: QuerySet[Run]) -> QuerySet[Run]:
        if not self.is_valid():
            return runs.none()
        chosen = self.cleaned_data
        if environment := chosen["environment"]:
            runs = runs.filter(
                pk__in=RunEnvironment.objects.filter(revision__environment=environment).values("run")
            )
        if chosen["sweep"] is not None:
            runs = runs.filter(sweep_member__sweep=chosen["sweep"])
        exact = {name: chosen[name] for name in ("status", "kind") if chosen[name]}
        return matching(runs.filter(**exact), chosen["search"])
