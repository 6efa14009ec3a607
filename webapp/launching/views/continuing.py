"""The ways to go on from a run."""

from contextlib import suppress

from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_POST

from webapp.accounts.authentication import user_of
from webapp.errors import Conflict
from webapp.launching.resume_form import ResumeForm, changeable_values
from webapp.launching.warm_start import continue_with_rl
from webapp.pages.edits import Edit, EditConflict
from webapp.pages.responses import outcome_as_message, problems_to, render_page
from webapp.runs.models import Run


def resume_form(request: HttpRequest, pk: int) -> HttpResponse:
    run = get_object_or_404(Run, pk=pk, kind=Run.Kind.TRAINING)
    edit = Edit(run, changeable_values, request.POST)
    if request.method != "POST":
        form = ResumeForm.prefilled(run, request.GET.dict())
    else:
        form = ResumeForm(request.POST.dict(), run)
        try:
            with problems_to(form.add_problems), suppress(EditConflict), edit.saving(form.wanted()):
                return redirect("pages:run", form.resume(user_of(request)).pk)
        except Conflict as error:
            form.root.problems.append(str(error))
        if edit.has_conflict:
            form = ResumeForm.merged(run, request.POST.dict(), edit.taken)
    context = {"run": run, "form": form, "edit": edit, "checkpoint": run.checkpoints.order_by("step").last()}
    status = 409 if edit.has_conflict else 400 if form.troubled else 200
    return render_page(request, "runs/resume.html", context, status=status)


@require_POST
def with_rl(request: HttpRequest, pk: int) -> HttpResponse:
    run = get_object_or_404(Run, pk=pk)
    with outcome_as_message(request):
        run = continue_with_rl(run, user=user_of(request))
    return redirect("pages:run", run.pk)


@never_cache
def next_step(request: HttpRequest, pk: int) -> HttpResponse:
    """A part of the run's page, fetched again when its status changes."""
    return render_page(request, "launching/run_next_step.html", {"run": get_object_or_404(Run, pk=pk)})
