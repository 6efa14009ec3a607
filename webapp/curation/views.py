"""The pages that show pass rates and filter by them, and those that make datasets of demonstrations."""

from collections.abc import Mapping
from typing import Any, cast

from django.contrib import messages
from django.db.models import Count, Max, Min, Prefetch, Q
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect
from django.urls import reverse
from django.utils.html import format_html
from django.utils.http import urlencode
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_POST

from rollouts.errors import InvalidInput
from webapp.accounts.authentication import user_of
from webapp.curation import serializers
from webapp.curation.demonstrating import save_kept, start_demonstrating, stop_demonstrating
from webapp.curation.filtering import Filtered, filter_by_pass_rate
from webapp.curation.links import relaunch_path, warm_start_path
from webapp.curation.models import DemonstrationJob
from webapp.curation.pass_rates import (
    ORDERS,
    PassRates,
    TaskRate,
    first_step_of_reward,
    pass_rates_of,
    passed_over,
    samples_to_train,
)
from webapp.curation.saved_searches import described, matches_in, save_search
from webapp.environments.models import Environment
from webapp.environments.plain_form import PlainForm, checked
from webapp.pages.responses import outcome_as_message, paged, problems_to, render_page, whole_number
from webapp.runs.models import Run
from webapp.trajectories.groups import FIRST_CALLS
from webapp.trajectories.models import Group, Rollout
from webapp.trajectories.reading import opening_images, opening_question
from webapp.trajectories.search.filters import RolloutFilters

CHART_HEIGHT, SHORTEST_BAR = 100, 2
COLUMNS = {
    "pass_rate": "Pass rate",
    "scored": "Scored",
    "unscored": "Unscored",
    "reward_min": "Lowest reward",
    "reward_max": "Highest reward",
}
RANGE_LABELS = {
    "min_rate": "Lowest pass rate",
    "max_rate": "Highest pass rate",
    "untried": "Tasks never tried",
}
JOB_LABELS = {
    "url": "URL",
    "model": "Model",
    "api_key_secret": "Secret with its key",
    "tasks": "Tasks",
    "samples": "Rollouts of each",
    "min_reward": "Lowest reward",
    "name": "Name",
    "max_tokens": "Reply tokens",
    "temperature": "Temperature",
    "concurrency": "Requests at once",
    "timeout": "Timeout",
}
JOBS_SHOWN = 10


def pass_rates(request: HttpRequest, pk: int) -> HttpResponse:
    """The query says which rates are shown, and a POST to it filters the dataset by them."""
    run = get_object_or_404(Run.objects.prefetch_related("environments"), pk=pk)
    asked = {
        name: request.GET[name] for name in serializers.RatesQuery().get_fields() if request.GET.get(name)
    }
    context: dict[str, Any] = {
        "run": run,
        "asked": asked,
        "first_step": first_step_of_reward(run),
        "trains": samples_to_train(run),
        "eval_steps": run.evaluations.order_by("-step").values_list("step", flat=True),
    }
    try:
        rates = pass_rates_of(run, **checked(serializers.RatesQuery, asked))
    except InvalidInput as error:
        context["problems"] = error.problems
        return render_page(request, "curation/pass_rates.html", context, status=400 if asked else 200)
    form = PlainForm(serializers.RangeSerializer, request.POST, **RANGE_LABELS)
    if request.method == "POST":
        with problems_to(form.add_problems):
            values = form.values(revise="revise" in request.POST)
            return _show_filtered(request, run, filter_by_pass_rate(rates, **values, user=user_of(request)))
    order = asked_order if (asked_order := request.GET.get("order", "")) in ORDERS else "pass_rate"
    page = paged(request, rates.ordered(order))
    context |= {
        "rates": rates,
        "counts": rates.counts(),
        "bars": _bars(rates),
        "best": max((each.reward_max for each in rates.tasks if each.reward_max is not None), default=None),
        "passed_over": passed_over(run),
        "form": form,
        "columns": [_heading(name, title, order) for name, title in {"task": "Task", **COLUMNS}.items()],
        "page": page,
        "rows": _with_questions(rates, list(page)),
    }
    return render_page(request, "curation/pass_rates.html", context, status=form.status)


def _show_filtered(request: HttpRequest, run: Run, filtered: Filtered) -> HttpResponse:
    text = f"Made this dataset. {filtered.untried:,} of its {filtered.dataset.row_count:,} tasks were never tried."
    if revision := filtered.revision:
        again = reverse("pages:launch", query={"environment": revision.environment_id})
        link = relaunch_path(run, {}) if run.kind == Run.Kind.TRAINING else again
        text = format_html('{} {}, trains on it. <a href="{}">Launch a run</a>', text, revision, link)
    messages.success(request, text)
    return redirect("pages:dataset", filtered.dataset.pk)


def _heading(name: str, title: str, order: str) -> dict[str, str]:
    sort = {name: "ascending", f"-{name}": "descending"}.get(order, "")
    return {"title": title, "sort": sort, "order": f"-{name}" if order == name else name}


def _bars(rates: PassRates) -> list[dict[str, Any]]:
    histogram = rates.histogram()
    tallest = max(bar.tasks for bar in histogram)
    heights = (
        bar.tasks and max(SHORTEST_BAR, round(CHART_HEIGHT * bar.tasks / tallest)) for bar in histogram
    )
    return [
        {**bar._asdict(), "height": height, "top": CHART_HEIGHT - height}
        for bar, height in zip(histogram, heights, strict=True)
    ]


def _with_questions(rates: PassRates, shown: list[TaskRate]) -> list[tuple[TaskRate, str, list[str]]]:
    groups = Group.objects.filter(
        run=rates.played.run_id,
        environment=rates.played,
        task__in=[each.task for each in shown],
        evaluation__isnull=rates.eval_step is None,
    )
    latest = groups.values("task").annotate(latest=Max("id")).values("latest")
    rollouts = (
        Rollout.objects.filter(group__in=latest, index=0)
        .select_related("group")
        .only("group__task", "messages")
    )
    questions = {
        each.group.task: (
            opening_question(list(each.calls.all()), each.messages),
            opening_images(list(each.calls.all())),
        )
        for each in rollouts.prefetch_related(Prefetch("calls", FIRST_CALLS))
    }
    return [(each, *questions.get(each.task, ("", []))) for each in shown]


def save_demonstrations(request: HttpRequest, pk: int) -> HttpResponse:
    """The query is a search of the run's rollouts. A dataset is for one of its environments."""
    run = get_object_or_404(Run.objects.prefetch_related("environments"), pk=pk)
    asked = {name: request.GET[name] for name in RolloutFilters.base_filters if request.GET.get(name)}
    uses, position = list(run.environments.all()), whole_number(asked.get("position"))
    played = next((each for each in uses if each.position == position), uses[0])
    environment, search = played.revision.environment, {**asked, "run": str(run.pk)}
    form = PlainForm(serializers.NewSavedSearchSerializer, request.POST, name="Name")
    context: dict[str, Any] = {"run": run, "played": played, "form": form, "query": urlencode(asked)}
    with problems_to(form.add_problems):
        context["matches"] = _summary(environment, search)
        if request.method == "POST":
            values = form.values(search=search, held_out="held_out" in request.POST)
            saved = save_search(environment, **values, user=user_of(request))
            left_out = f" Left out: {described(saved.left_out)}." if saved.left_out else ""
            link = warm_start_path(environment.pk, saved.dataset.pk, run)
            text = 'Saved {} of the matches.{} <a href="{}">Launch a warm start on it</a>'
            messages.success(request, format_html(text, f"{saved.rollouts:,}", left_out, link))
            return redirect("pages:dataset", saved.dataset.pk)
    status = form.status if request.method == "POST" else 200
    return render_page(request, "curation/save_search.html", context, status=status)


def _summary(environment: Environment, search: Mapping[str, str]) -> dict[str, Any]:
    is_held_out = Q(group__evaluation__isnull=False, group__environment__eval_dataset__isnull=False)
    return Rollout.objects.filter(pk__in=matches_in(environment, search)).aggregate(
        count=Count("id"),
        held_out=Count("id", filter=is_held_out),
        unscored=Count("id", filter=Q(reward=None)),
        lowest=Min("reward"),
        highest=Max("reward"),
    )


def demonstrate(request: HttpRequest, pk: int) -> HttpResponse:
    environment = get_object_or_404(Environment, pk=pk)
    jobs = list(
        DemonstrationJob.objects.filter(revision__environment=environment).order_by("-id")[:JOBS_SHOWN]
    )
    typed = (
        cast(Mapping[str, Any], request.POST) if request.method == "POST" else _typed(jobs[0]) if jobs else {}
    )
    form = PlainForm(serializers.DemonstrationSettingsSerializer, typed, **JOB_LABELS)
    keeps_reasoning = bool(typed.get("keep_reasoning"))
    if request.method == "POST":
        with problems_to(form.add_problems):
            values = form.values(keep_reasoning=keeps_reasoning)
            job = start_demonstrating(environment, **values, user=user_of(request))
            return redirect("pages:demonstration-job", job.pk)
    context = {"environment": environment, "form": form, "keeps_reasoning": keeps_reasoning, "jobs": jobs}
    return render_page(request, "curation/demonstrate.html", context, status=form.status)


def _typed(job: DemonstrationJob) -> dict[str, Any]:
    """As text, since a form shows 0 as blank."""
    values = {**job.remote, "tasks": job.tasks, "samples": job.samples, "min_reward": job.min_reward}
    return {name: str(value) for name, value in values.items() if value is not None and value is not False}


@never_cache
def demonstration_job(request: HttpRequest, pk: int) -> HttpResponse:
    job = get_object_or_404(
        DemonstrationJob.objects.select_related("revision__environment", "dataset"), pk=pk
    )
    launch = job.dataset_id and warm_start_path(job.revision.environment_id, job.dataset_id)
    context = {"job": job, "launch": launch, "may_save": job.has_ended and job.kept and job.played.exists()}
    return render_page(request, "curation/job.html", context)


@require_POST
def stop_job(request: HttpRequest, pk: int) -> HttpResponse:
    with outcome_as_message(request):
        stop_demonstrating(get_object_or_404(DemonstrationJob, pk=pk))
    return redirect("pages:demonstration-job", pk)


@require_POST
def save_job(request: HttpRequest, pk: int) -> HttpResponse:
    with outcome_as_message(request):
        save_kept(get_object_or_404(DemonstrationJob, pk=pk))
    return redirect("pages:demonstration-job", pk)
