"""The pages that import a dataset from the hub, show its duplicates, split it, and preview its prompts."""

from collections.abc import Mapping
from typing import Any

from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect
from django.views.decorators.cache import never_cache

from rollouts.errors import InvalidInput
from webapp.accounts.authentication import user_of
from webapp.environments.duplicates import Duplicates, Match
from webapp.environments.hub.imports import default_import_name, start_hub_import
from webapp.environments.models import Dataset, Environment, HubImport, PromptPreview
from webapp.environments.plain_form import PlainForm, checked
from webapp.environments.serializers import (
    ComparisonSerializer,
    NewHubImportSerializer,
    NewSplitSerializer,
    PreviewSettingsSerializer,
)
from webapp.environments.split_columns import split_columns
from webapp.environments.subsets import copy_without, split_dataset
from webapp.errors import Conflict
from webapp.jobs.models import Status
from webapp.launching.previews import start_preview
from webapp.pages.responses import paged, problems_to, render_page
from webapp.projects.choice import ProjectChoice

SHOWN_ROWS = 4
IMPORT_LABELS = {
    "repository": "Dataset",
    "config": "Config",
    "split": "Split",
    "revision": "Revision",
    "max_rows": "Row limit",
    "name": "Name",
}
FIRST_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PREVIEW_LABELS = {
    "model": "Model",
    "max_tokens": "Reply tokens",
    "context_length": "Context length",
    "chat_template_kwargs": "Chat template kwargs",
    "chat_template": "Chat template",
    "tool_call_format": "Tool call format",
    "processor_kwargs": "Processor kwargs",
}
CHART_HEIGHT, SHORTEST_BAR = 100, 2


def start_import(request: HttpRequest) -> HttpResponse:
    form = _import_form(request.POST, request.POST.get("project", ""))
    if request.method == "POST":
        with problems_to(form.add_problems):
            return redirect("pages:hub-import", start_hub_import(**form.values(), user=user_of(request)).pk)
    return render_page(request, "datasets/import.html", {"form": form}, status=form.status)


@never_cache
def follow_import(request: HttpRequest, pk: int) -> HttpResponse:
    job = get_object_or_404(HubImport, pk=pk)
    if job.status == Status.SUCCEEDED and job.dataset_id:
        return redirect("pages:dataset", job.dataset_id)
    typed = {name: getattr(job, name) for name in IMPORT_LABELS}
    if job.name == default_import_name(job.repository, job.config, job.split):
        del typed["name"]  # So that it follows a corrected config or split.
    form = _import_form(typed, str(job.project_id))
    return render_page(request, "datasets/import.html", {"form": form, "job": job})


def _import_form(typed: Mapping[str, Any], project: str) -> PlainForm:
    form, choice = PlainForm(NewHubImportSerializer, typed, **IMPORT_LABELS), ProjectChoice(project)
    if choice.is_needed or project:
        form.inputs["project"] = choice.input
    return form


def split(request: HttpRequest, pk: int) -> HttpResponse:
    dataset = get_object_or_404(Dataset, pk=pk)
    form = PlainForm(NewSplitSerializer, request.POST, size="Held out", seed="Seed")
    columns = request.POST.getlist("columns")
    if request.method == "POST":
        with problems_to(form.add_problems):
            training = split_dataset(dataset, **form.values(columns=columns), user=user_of(request))
            held_out = dataset.row_count - training.row_count
            messages.success(request, f"Made two datasets: this one to train on, and {held_out:,} held out.")
            return redirect("pages:dataset", training.pk)
    context = {"dataset": dataset, "form": form, "columns": columns or split_columns(dataset)}
    return render_page(request, "datasets/split.html", context, status=form.status)


def duplicates(request: HttpRequest, pk: int) -> HttpResponse:
    """The query says what is compared, and a POST to it makes a copy without those rows."""
    dataset = get_object_or_404(Dataset, pk=pk)
    columns, other = request.GET.getlist("columns"), request.GET.get("other") or None
    others = Dataset.objects.filter(project=dataset.project_id, discovered=False).exclude(pk=pk)
    context: dict[str, Any] = {"dataset": dataset, "others": others.order_by("-id"), "other": other}
    try:
        duplicates = Duplicates(
            dataset, **checked(ComparisonSerializer, {"columns": columns, "other": other})
        )
    except InvalidInput as error:
        context |= {"problems": error.problems.values(), "columns": columns}
        return render_page(request, "datasets/duplicates.html", context, status=400)
    if request.method == "POST":
        try:
            copy = copy_without(duplicates, user=user_of(request))
        except Conflict as error:
            context["problems"] = [str(error)]
        else:
            messages.success(request, f"Made this copy, without {duplicates.row_count:,} of the rows.")
            return redirect("pages:dataset", copy.pk)
    page = paged(request, range(duplicates.task_count))
    matches = duplicates.matches(max(0, page.start_index() - 1), page.end_index())
    context |= {
        "duplicates": duplicates,
        "columns": duplicates.columns,
        "page": page,
        "sets": _sets(duplicates, matches),
    }
    return render_page(
        request, "datasets/duplicates.html", context, status=409 if "problems" in context else 200
    )


def _sets(duplicates: Duplicates, matches: list[Match]) -> list[dict[str, Any]]:
    """The first few rows of each match, from both datasets."""
    own = _cells(duplicates.dataset, duplicates.dataset, [match.rows for match in matches])
    others = _cells(duplicates.other, duplicates.dataset, [match.other_rows for match in matches])
    sets = []
    for match in matches:
        rows = [(duplicates.dataset, index, own[index]) for index in match.rows[:SHOWN_ROWS]]
        if duplicates.other:
            rows += [(duplicates.other, index, others[index]) for index in match.other_rows[:SHOWN_ROWS]]
        sets.append({"rows": rows, "more": match.count + match.other_count - len(rows)})
    return sets


def _cells(source: Dataset | None, shown: Dataset, indices: list[list[int]]) -> dict[int, list[Any]]:
    """Rows of `source` by index, under the columns of `shown`."""
    if source is None:
        return {}
    spellings = {name.casefold(): name for name in source.columns}
    columns = [name if name in source.columns else spellings.get(name.casefold()) for name in shown.columns]
    tasks = source.tasks.filter(index__in=[index for each in indices for index in each[:SHOWN_ROWS]])
    return {task.index: [task.data.get(column) for column in columns] for task in tasks}


@never_cache
def preview(request: HttpRequest, pk: int) -> HttpResponse:
    environment = get_object_or_404(Environment.objects.select_related("current"), pk=pk)
    previews = PromptPreview.objects.filter(revision__environment=environment)
    latest = previews.select_related("revision__dataset", "revision__eval_dataset").order_by("-id").first()
    typed = {name: getattr(latest, name) for name in PREVIEW_LABELS} if latest else {"model": FIRST_MODEL}
    if typed.get("tool_call_format") == "auto":  # Left blank, it is inherited from a checkpoint.
        del typed["tool_call_format"]
    form = PlainForm(
        PreviewSettingsSerializer, request.POST if request.method == "POST" else typed, **PREVIEW_LABELS
    )
    form.inputs["tool_call_format"].default = "auto"
    if request.method == "POST":
        with problems_to(form.add_problems):
            start_preview(environment.revision, **form.values(), user=user_of(request))
            return redirect("pages:environment-preview", pk)
    context = {"environment": environment, "form": form, "job": latest, "parts": _parts(latest)}
    return render_page(request, "environments/preview.html", context, status=form.status)


def _parts(job: PromptPreview | None) -> list[dict[str, Any]]:
    if job is None or not job.result:
        return []
    named = [
        ("Training", job.revision.dataset, job.result["training"]),
        ("Held out", job.revision.eval_dataset, job.result["held_out"]),
    ]
    return [
        {**found, "title": title, "dataset": dataset, "bars": _bars(found["histogram"], job)}
        for title, dataset, found in named
        if found
    ]


def _bars(histogram: list[dict[str, int]], job: PromptPreview) -> list[dict[str, Any]]:
    """Each is coloured by the longest prompt that it may hold. A single row still makes a visible bar."""
    window, tallest = job.result["context_length"], max((bar["rows"] for bar in histogram), default=1)
    bars = []
    for bar in histogram:
        height = bar["rows"] and max(SHORTEST_BAR, round(CHART_HEIGHT * bar["rows"] / tallest))
        fit = (
            "too-long"
            if bar["to"] >= window
            else "cramped"
            if bar["to"] + job.max_tokens > window
            else "fits"
        )
        bars.append({**bar, "height": height, "top": CHART_HEIGHT - height, "fit": fit})
    return bars
