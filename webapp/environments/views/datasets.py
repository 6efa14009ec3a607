"""The pages that list, upload and show datasets."""

from datetime import timedelta
from pathlib import PurePath
from typing import BinaryIO, cast

from django.contrib import messages
from django.db.models import Exists, OuterRef, Q, QuerySet
from django.db.models.functions import Now
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect

from rollouts.errors import InvalidInput, TooLarge
from webapp.accounts.authentication import user_of
from webapp.accounts.models import Project
from webapp.environments import services
from webapp.environments.duplicates import Duplicates, overlaps_in
from webapp.environments.models import Dataset, Environment, HubImport
from webapp.errors import MAX_NAME_LENGTH
from webapp.jobs.models import ACTIVE, Status
from webapp.pages.responses import paged, render_page, whole_number
from webapp.pages.schema_forms import Input
from webapp.projects.choice import ProjectChoice
from webapp.projects.context import listed
from webapp.projects.relabelling import by_labels

FAILURES_SHOWN = timedelta(hours=1)


def dataset_list(request: HttpRequest) -> HttpResponse:
    datasets = listed(
        request, Dataset.objects.filter(discovered=False).select_related("project").order_by("-id")
    )
    context = {
        "page": paged(request, by_labels(request, datasets)),
        "has_any": datasets.exists(),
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
    file.help = (
        "CSV, TSV, JSONL, JSON, Parquet or Excel. Each row becomes a task. A zip may hold its images too."
    )
    images = Input(
        name="images", label="Images", help="Only if the table names image files: a zip or a folder of them."
    )
    name = Input(name="name", label="Name", help="The file's name, unless set.")
    sheet = Input(
        name="sheet", label="Sheet", help="Only for a workbook with several, or a zip with several tables."
    )
    name.text, sheet.text, status = request.POST.get("name", ""), request.POST.get("sheet", ""), 200
    project = ProjectChoice(request.POST.get("project", ""))
    inputs = {each.name: each for each in [name, sheet, *([project.input] if project.is_needed else [])]}
    if request.method == "POST":
        try:
            created = _create_dataset(request, name.text, sheet.text.strip(), project.chosen())
            if created.reused:
                messages.info(request, "This file was uploaded before, so nothing new was stored.")
            return redirect("pages:dataset", created.pk)
        except InvalidInput as error:
            status = 413 if isinstance(error, TooLarge) else 400
            for field, text in error.problems.items():
                {**inputs, "images": images}.get(field, file).problems.append(text[:1].upper() + text[1:])
    return render_page(
        request,
        "datasets/upload.html",
        {"file": file, "images": images, "inputs": inputs.values()},
        status=status,
    )


def _create_dataset(request: HttpRequest, name: str, sheet: str, project: Project | None) -> Dataset:
    file, images = request.FILES.get("file"), request.FILES.get("images")
    if file is None:  # A folder may have its table in it.
        file, images = images, None
    if file is None:
        raise InvalidInput({"file": "Choose a file."})
    filename = file.name or ""
    return services.create_dataset(
        name=name.strip() or PurePath(filename).stem[:MAX_NAME_LENGTH],
        reuse=None if name.strip() else True,
        images=cast(BinaryIO | None, images),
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
