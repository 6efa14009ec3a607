"""The list of sweeps, and one sweep's page."""

from contextlib import suppress

from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_POST

from webapp.jobs.models import ENDED
from webapp.launching.models import Sweep
from webapp.launching.sweep_results import HELD_OUT, METRICS, Variant, variants_of
from webapp.launching.sweeps import rename_sweep, statuses_of, stop_sweep, sweeps
from webapp.pages.edits import Edit, EditConflict
from webapp.pages.responses import paged, problems_to, render_page
from webapp.pages.schema_forms import Input
from webapp.projects.context import listed
from webapp.run_files.grids import SEED, label
from webapp.runs.listing import with_environments
from webapp.runs.models import Run
from webapp.runs.table import table_of

MAIN_CHARTS = (HELD_OUT, "reward_mean")
COLOURS = 7


def sweep_list(request: HttpRequest) -> HttpResponse:
    page = paged(request, listed(request, sweeps()))
    rows = [(each, statuses_of(each)) for each in page]
    is_changing = any(statuses.keys() - ENDED for _, statuses in rows)
    return render_page(
        request, "launching/sweeps.html", {"page": page, "rows": rows, "is_changing": is_changing}
    )


@never_cache
def sweep(request: HttpRequest, pk: int) -> HttpResponse:
    found = get_object_or_404(sweeps(), pk=pk)
    statuses, variants = statuses_of(found), variants_of(found)
    first = with_environments(found.runs).order_by("id").first()
    asked = [name for name in request.GET.getlist("metric") if name in METRICS]
    charts = {name: METRICS[name] for name in (*MAIN_CHARTS, *asked)}
    context = {
        "sweep": found,
        "statuses": statuses,
        "is_unended": bool(statuses.keys() - ENDED),
        "varied": [name for name in found.grid if name != SEED],
        "rows": [(each, [label(value) for value in each.settings.values()]) for each in variants],
        "best": _best(variants),
        "colours": COLOURS,
        "changed": found.runs.filter(changes__isnull=False).distinct().only("name"),
        "first": first,
        "trains": first and first.kind == Run.Kind.TRAINING,
        "asked": list(charts)[len(MAIN_CHARTS) :],
        "charts": charts,
        "more_charts": {name: metric for name, metric in METRICS.items() if name not in charts},
    }
    context |= table_of(request, found.runs, [f"config.{name}" for name in found.grid if name != "model"])
    return render_page(request, "launching/sweep.html", context)


def _best(variants: list[Variant]) -> int | None:
    """The number of the one with the highest held-out reward, if two or more are final and it has no equal."""
    ranked = sorted((each.held_out.mean, each.number) for each in variants if each.final and each.held_out)
    return ranked[-1][1] if len(ranked) > 1 and ranked[-1][0] > ranked[-2][0] else None


@never_cache
def rename(request: HttpRequest, pk: int) -> HttpResponse:
    found, status = get_object_or_404(Sweep, pk=pk), 200
    edit = Edit(found, lambda each: {"name": each.name}, request.POST)
    typed = request.POST.get("name", found.name)
    name = Input(name="name", label="Name", text=typed, help="Its runs keep their names.", required=True)
    if request.method == "POST":
        shown = problems_to(lambda problems: name.problems.extend(problems.values()))
        with shown, suppress(EditConflict), edit.saving({"name": typed}):
            rename_sweep(found, typed)
            messages.success(request, "The name is saved.")
            return redirect("pages:sweep", pk)
        name.text, status = edit.taken.get("name", typed), 409 if edit.has_conflict else 400
    context = {"sweep": found, "name": name, "edit": edit}
    return render_page(request, "launching/rename_sweep.html", context, status=status)


@require_POST
def stop(request: HttpRequest, pk: int) -> HttpResponse:
    if stop_sweep(get_object_or_404(Sweep, pk=pk)):
        messages.success(request, "Its runs are stopped. Those that were running save a checkpoint first.")
    else:
        messages.info(request, "All its runs have ended, or are stopping already.")
    return redirect("pages:sweep", pk)
