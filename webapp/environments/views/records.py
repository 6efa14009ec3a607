from collections.abc import Callable
from contextlib import nullcontext, suppress
from datetime import timedelta
from pathlib import PurePath
from typing import BinaryIO, cast

from django.contrib import messages
from django.db.models import Count, Exists, OuterRef, Q, QuerySet
from django.db.models.functions import Now
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_POST

from rollouts.errors import InvalidInput, TooLarge
from webapp.accounts.authentication import user_of
from webapp.accounts.models import Project
from webapp.environments import services
from webapp.environments.archives import listings_of
from webapp.environments.duplicates import Duplicates, check_data, overlaps_in
from webapp.environments.forms import EnvironmentForm, as_typed, edited_values, first_draft
from webapp.environments.models import ConnectionTest, Dataset, Environment, HubImport
from webapp.errors import MAX_NAME_LENGTH
from webapp.jobs.models import ACTIVE, Status
from webapp.pages.edits import Edit, EditConflict
from webapp.pages.responses import paged, problems_to, render_page, whole_number
from webapp.pages.schema_forms import Input
from webapp.projects.choice import ProjectChoice
from webapp.projects.context import listed
from webapp.runs.listing import listed_runs

RECENT_RUNS = 10
FAILURES_SHOWN = timedelta(hours=1)
TEST_PANEL = "environments/connection_test.html"
"""The part of a page that shows a test, with which each view of the "Test connection" button answers."""


def dataset_list(request: HttpRequest) -> HttpResponse:
    context = {
        "page": paged(
            request,
            listed(
                request, Dataset.objects.filter(discovered=False).select_related("project").order_by("-id")
            ),
        ),
        "imports": listed(request, _unfinished_imports()),
    }
    return render_page(request, "datasets/list.html", context)


def _unfinished_imports() -> QuerySet[HubImport]:
    """Those under way, and recent failures that were not tried again."""
    retries = HubImport.objects.filter(
        project=OuterRef("project"), repository=OuterRef("repository"), pk__gt=OuterRef("pk")
    )
    failed = Q(~Exists(retries), status=Status.FAILED, ended_at__gt=Now() - FAILURES_SHOWN)
    return HubImport.objects.filter(Q(status__in=ACTIVE) | failed).order_by("id")


def upload(request: HttpRequest) -> HttpResponse:
    file = Input(name="file", label="File", widget="file", required=True)
    file.help = "CSV, TSV, JSONL, JSON, Parquet or Excel. Each row becomes a task."
    name = Input(name="name", label="Name", help="The file's name, unless set.")
    sheet = Input(name="sheet", label="Sheet", help="Only for an Excel workbook that has several.")
    name.text, sheet.text, status = request.POST.get("name", ""), request.POST.get("sheet", ""), 200
    project = ProjectChoice(request.POST.get("project", ""))
    inputs = {each.name: each for each in [name, sheet, *([project.input] if project.is_needed else [])]}
    if request.method == "POST":
        try:
            created = _create_dataset(request, name.text, sheet.text.strip(), project.chosen())
            return redirect("pages:dataset", created.pk)
        except InvalidInput as error:
            status = 413 if isinstance(error, TooLarge) else 400
            for field, text in error.problems.items():
                inputs.get(field, file).problems.append(text[:1].upper() + text[1:])
    return render_page(
        request, "datasets/upload.html", {"file": file, "inputs": inputs.values()}, status=status
    )


def _create_dataset(request: HttpRequest, name: str, sheet: str, project: Project | None) -> Dataset:
    file = request.FILES.get("file")
    if file is None:
        raise InvalidInput({"file": "Choose a file."})
    filename = file.name or ""
    name = name.strip() or PurePath(filename).stem[:MAX_NAME_LENGTH]
    return services.create_dataset(
        name=name,
        file=cast(BinaryIO, file),
        filename=filename,
        sheet=sheet,
        user=user_of(request),
        project=project,
    )


def dataset_detail(request: HttpRequest, pk: int) -> HttpResponse:
    dataset = get_object_or_404(Dataset.objects.select_related("held_out"), pk=pk)
    page = paged(request, range(dataset.row_count))  # By index, so a late page is as quick as the first.
    if "page" not in request.GET and (task := whole_number(request.GET.get("task"))):
        page = page.paginator.get_page(task // page.paginator.per_page + 1)
    using = Environment.objects.filter(Q(current__dataset=pk) | Q(current__eval_dataset=pk))
    environments = using.select_related("current__dataset", "current__eval_dataset").order_by("-id")
    tasks = dataset.tasks.filter(index__in=list(page)).order_by("index")
    context = {
        "dataset": dataset,
        "page": page,
        "rows": [(task.index, [task.data.get(column) for column in dataset.columns]) for task in tasks],
        "environments": environments,
        "findings": [Duplicates(dataset), *overlaps_in(environment.revision for environment in environments)],
    }
    return render_page(request, "datasets/detail.html", context)


def environment_list(request: HttpRequest) -> HttpResponse:
    environments = listed(
        request, Environment.objects.select_related("project", "current__dataset", "current__eval_dataset")
    )
    page = paged(request, environments.annotate(run_count=Count("revisions__uses")).order_by("-id"))
    return render_page(request, "environments/list.html", {"page": page})


def environment_detail(request: HttpRequest, pk: int) -> HttpResponse:
    environment = get_object_or_404(Environment.objects.select_related("current"), pk=pk)
    number = whole_number(request.GET.get("revision")) or environment.revision.number
    revision = get_object_or_404(
        environment.revisions.select_related("dataset", "eval_dataset"), number=number
    )
    context = {
        "environment": environment,
        "revision": revision,
        "listings": listings_of(revision),
        "check": check_data(revision),
        "revisions": environment.revisions.select_related("created_by").defer("spec").order_by("-number"),
        "runs": listed_runs().filter(environments__revision__environment=environment)[:RECENT_RUNS],
    }
    return render_page(request, "environments/detail.html", context)


def edit_environment(request: HttpRequest, pk: int | None = None) -> HttpResponse:
    environment = None if pk is None else get_object_or_404(Environment, pk=pk)
    edit = environment and Edit(
        environment, lambda each: edited_values(services.draft_of(each)), request.POST
    )
    if request.method != "POST":
        typed = (
            as_typed(environment)
            if environment
            else first_draft(request.GET.get("dataset"), user_of(request))
        )
        form = EnvironmentForm(typed, environment)
    else:
        form = EnvironmentForm(request.POST, environment)
        with problems_to(form.add_problems), suppress(EditConflict):
            with edit.saving(form.values()) if edit else nullcontext():
                saved = form.save(user_of(request))
            messages.success(request, f"Saved as revision {saved.revision.number}.")
            return redirect("pages:environment", saved.pk)
    status = 400 if form.troubled else 200
    if environment and edit and edit.has_conflict:
        form, status = EnvironmentForm(edit.merged(request.POST, as_typed(environment)), environment), 409
    context = {"form": form, "environment": environment, "edit": edit}
    return render_page(request, "environments/edit.html", context, status=status)


@require_POST
def test_form(request: HttpRequest, pk: int | None = None) -> HttpResponse:
    environment = None if pk is None else get_object_or_404(Environment, pk=pk)
    form = EnvironmentForm(request.POST, environment)
    return _start_test(request, lambda: form.test(user_of(request)))


@require_POST
def test_saved(request: HttpRequest, pk: int) -> HttpResponse:
    environment = get_object_or_404(Environment, pk=pk)
    draft, user = services.draft_of(environment), user_of(request)
    return _start_test(
        request, lambda: services.start_connection_test(draft, environment=environment, user=user)
    )


@never_cache
def follow_test(request: HttpRequest, pk: int) -> HttpResponse:
    return render_page(request, TEST_PANEL, {"test": get_object_or_404(ConnectionTest, pk=pk)})


def _start_test(request: HttpRequest, start: Callable[[], ConnectionTest]) -> HttpResponse:
    try:
        return render_page(request, TEST_PANEL, {"test": start()})
    except InvalidInput as error:  # Part of the test's answer, and no failure of the request.
        return render_page(request, TEST_PANEL, {"problems": error.problems})
