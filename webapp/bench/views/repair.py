"""The pages that rescore a run and fork it."""

from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_POST

from rollouts.errors import InvalidInput
from webapp.accounts.authentication import user_of
from webapp.bench.comparison import Change, groups_of, summary_of, with_replies
from webapp.bench.forms import ForkForm, RescoreForm
from webapp.bench.models import Rescore
from webapp.bench.repair import stop_rescore
from webapp.errors import Conflict
from webapp.pages.responses import paged, problems_to, render_page, whole_number
from webapp.runs.models import Checkpoint, Run

GROUPS_PER_PAGE = 12


def new_rescore(request: HttpRequest, pk: int) -> HttpResponse:
    run, asked = get_object_or_404(Run, pk=pk), whole_number(request.GET.get("environment"))
    uses = list(run.environments.select_related("revision__environment__current"))
    played = next((use for use in uses if use.revision.environment_id == asked), uses[0])
    form, status = RescoreForm(request.POST, played), 200
    if request.method == "POST":
        try:
            return redirect("pages:rescore", run.pk, form.start(user_of(request)).pk)
        except InvalidInput as error:
            form.add_problems(error.problems)
            status = 400
    earlier = paged(request, run.rescores.select_related("revision", "played").order_by("-id"))
    context = {"run": run, "uses": uses, "played": played, "form": form, "page": earlier}
    return render_page(request, "bench/new_rescore.html", context, status=status)


@never_cache
def rescore(request: HttpRequest, run: int, pk: int) -> HttpResponse:
    found = get_object_or_404(
        Rescore.objects.select_related("run", "revision", "played__revision"), run=run, pk=pk
    )
    summary, step = summary_of(found), whole_number(request.GET.get("step"))
    counts = summary["changes"]
    change = request.GET.get("change", "")
    if change not in counts:
        change = next((each for each in counts if counts[each]), Change.FLIPPED.value)
    page = paged(request, groups_of(found, change, step), GROUPS_PER_PAGE)
    held_out = {each["step"]: each for each in summary["steps"] if each["held_out"]}
    context = {
        "run": found.run,
        "rescore": found,
        "summary": summary,
        "changes": [(value, label, counts[value]) for value, label in Change.choices],
        "change": change,
        "step": step,
        "page": page,
        "groups": with_replies(list(page)),
        "checkpoints": [
            (each, held_out.get(each.step)) for each in found.run.checkpoints.order_by("step", "id")
        ],
    }
    return render_page(request, "bench/rescore.html", context)


@require_POST
def stop(request: HttpRequest, run: int, pk: int) -> HttpResponse:
    try:
        stop_rescore(get_object_or_404(Rescore, run=run, pk=pk))
    except Conflict as error:
        messages.warning(request, str(error))
    return redirect("pages:rescore", run, pk)


def fork(request: HttpRequest, pk: int) -> HttpResponse:
    checkpoint = get_object_or_404(Checkpoint.objects.select_related("run"), pk=pk)
    if request.method != "POST":
        form = ForkForm.prefilled(checkpoint, request.GET.dict())
    else:
        form = ForkForm(request.POST, checkpoint)
        with problems_to(form.add_problems):
            return redirect("pages:run", form.launch(user_of(request)).pk)
    context = {"checkpoint": checkpoint, "run": checkpoint.run, "form": form}
    return render_page(request, "bench/fork.html", context, status=400 if form.troubled else 200)
