"""The ways to go on from a run."""

from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect
from django.views.decorators.http import require_POST

from webapp.accounts.authentication import user_of
from webapp.errors import Conflict
from webapp.launching.resume_form import ResumeForm
from webapp.launching.warm_start import continue_with_rl
from webapp.pages.responses import outcome_as_message, problems_to, render_page
from webapp.runs.models import Run


def resume_form(request: HttpRequest, pk: int) -> HttpResponse:
    run = get_object_or_404(Run, pk=pk, kind=Run.Kind.TRAINING)
    if request.method != "POST":
        form = ResumeForm.prefilled(run, request.GET.dict())
    else:
        form = ResumeForm(request.POST.dict(), run)
        try:
            with problems_to(form.add_problems):
                return redirect("pages:run", form.resume(user_of(request)).pk)
        except Conflict as error:
            form.root.problems.append(str(error))
    context = {"run": run, "form": form, "checkpoint": run.checkpoints.order_by("step").last()}
    return render_page(request, "runs/resume.html", context, status=400 if form.troubled else 200)


@require_POST
def with_rl(request: HttpRequest, pk: int) -> HttpResponse:
    run = get_object_or_404(Run, pk=pk)
    with outcome_as_message(request):
        run = continue_with_rl(run, user=user_of(request))
    return redirect("pages:run", run.pk)
