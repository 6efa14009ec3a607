from collections.abc import Callable
from typing import Any

from django.contrib import messages
from django.db import transaction
from django.http import HttpRequest, HttpResponse, JsonResponse
from django.shortcuts import get_object_or_404, redirect
from django.urls import reverse
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_POST

from rollouts.errors import InvalidInput
from webapp.accounts.authentication import user_of
from webapp.environments.plain_form import PlainForm, checked
from webapp.errors import Conflict
from webapp.insights import dashboard
from webapp.pages.edits import lock
from webapp.pages.responses import problems_to, render_page, whole_number
from webapp.projects.code import may_write_code
from webapp.runs import services
from webapp.runs.exporting import export_checkpoint, why_no_adapter
from webapp.runs.forms import typed_priority
from webapp.runs.listing import with_environments
from webapp.runs.models import Checkpoint, Run
from webapp.runs.resuming import FINAL, newer_revisions, resume_with
from webapp.runs.serializers import NewExportSerializer

CONTROLS = {"pause": services.pause_run, "stop": services.stop_run}


@never_cache
def run_detail(request: HttpRequest, pk: int) -> HttpResponse:
    run = get_object_or_404(with_environments(Run.objects.select_related("checkpoint__run")), pk=pk)
    context = dashboard.page_of(run, everything="all" in request.GET)
    tabs = dashboard.tabs_of(run)
    asked = request.GET.get("tab")
    context |= {"tabs": tabs, "tab": asked if asked in tabs else "overview", "origin": _origin_of(run)}
    context["changes"] = run.changes.select_related("created_by")
    if run.kind == Run.Kind.TRAINING and run.status not in FINAL:
        context["newer_revisions"] = newer_revisions(run)
    return render_page(request, "runs/detail.html", context)


def _origin_of(run: Run) -> Checkpoint | None:
    """The checkpoint that it was forked from."""
    return Checkpoint.objects.filter(forks__run=run).select_related("run").first()


def checkpoints(request: HttpRequest, pk: int) -> HttpResponse:
    """A part of the run page, fetched again when an event changes it."""
    run = get_object_or_404(with_environments(Run.objects.all()), pk=pk)
    context = {"run": run, "checkpoints": dashboard.checkpoints_of(run, everything="all" in request.GET)}
    return render_page(request, "runs/parts/checkpoints.html", context)


def evaluations(request: HttpRequest, pk: int) -> HttpResponse:
    """A part of the run page, fetched again when an event changes it."""
    run = get_object_or_404(with_environments(Run.objects.all()), pk=pk)
    context = {"run": run, "evaluations": dashboard.latest_evaluations(run, everything="all" in request.GET)}
    return render_page(request, "runs/parts/evaluations.html", {**context, "origin": _origin_of(run)})


def parts(request: HttpRequest, pk: int) -> HttpResponse:
    """A part of the run page, fetched again when an event changes it."""
    run = get_object_or_404(Run, pk=pk)
    return render_page(request, "runs/parts/processes.html", {"run": run, "parts": dashboard.parts_of(run)})


@require_POST
def priority(request: HttpRequest, pk: int) -> HttpResponse:
    run, typed = get_object_or_404(Run, pk=pk), request.POST.get("priority", "")

    @transaction.atomic
    def set_unless_changed() -> None:
        lock(run)
        if str(run.priority) not in (request.POST.get("was", str(run.priority)), typed):
            raise Conflict(
                f"Somebody set its priority to {run.priority} meanwhile. Set it again to replace that."
            )
        services.set_priority(run, typed_priority(typed))

    return _act(request, run.pk, set_unless_changed)


@require_POST
def control(request: HttpRequest, pk: int, action: str) -> HttpResponse:
    run = get_object_or_404(Run, pk=pk)
    return _act(request, run.pk, lambda: CONTROLS[action](run))


@require_POST
def resume(request: HttpRequest, pk: int) -> HttpResponse:
    run, numbers = get_object_or_404(Run, pk=pk), request.POST.getlist("revisions")
    chosen = {"revisions": [whole_number(each) or 0 for each in numbers]} if numbers else {}
    return _act(request, run.pk, lambda: resume_with(run, user=user_of(request), **chosen))


@require_POST
def export(request: HttpRequest, pk: int) -> HttpResponse:
    checkpoint, chosen = get_object_or_404(Checkpoint, pk=pk), {"format": request.POST.get("format", "")}
    return _act(
        request,
        checkpoint.run_id,
        lambda: export_checkpoint(checkpoint, **checked(NewExportSerializer, chosen), user=user_of(request)),
    )


def new_export(request: HttpRequest, pk: int) -> HttpResponse:
    checkpoint = get_object_or_404(Checkpoint, pk=pk)
    labels = {"format": "Format", "dtype": "Data type", "hub_repository": "Push to the hub"}
    form = PlainForm(NewExportSerializer, request.POST, **labels, hub_visibility="Visibility")
    if request.method == "POST":
        with problems_to(form.add_problems):
            export_checkpoint(checkpoint, **form.values(), user=user_of(request))
            return redirect(reverse("pages:run", args=[checkpoint.run_id], query={"tab": "checkpoints"}))
    context: dict[str, Any] = {"checkpoint": checkpoint, "run": checkpoint.run, "form": form}
    context |= {
        "may_push": may_write_code(user_of(request)),
        "why_no_adapter": why_no_adapter(checkpoint.run),
    }
    return render_page(request, "runs/export.html", context, status=form.status)


@require_POST
def pin(request: HttpRequest, pk: int, pinned: bool) -> HttpResponse:
    checkpoint = get_object_or_404(Checkpoint, pk=pk)
    return _act(request, checkpoint.run_id, lambda: services.pin_checkpoint(checkpoint, pinned=pinned))


def _act(request: HttpRequest, run_id: int, action: Callable[[], object]) -> HttpResponse:
    """The live page asks for JSON and learns the outcome from events. A plain form is redirected."""
    is_live = request.headers.get("Accept") == "application/json"
    try:
        action()
    except (Conflict, InvalidInput) as error:
        if is_live:
            return JsonResponse({"problem": str(error)}, status=409 if isinstance(error, Conflict) else 400)
        messages.error(request, str(error))
    return JsonResponse({}) if is_live else redirect("pages:run", run_id)
