"""The parts of the run page that it fetches again as the run goes on, and the page that compares runs."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404

from rollouts.errors import InvalidInput
from webapp.insights.behaviours.history import behaviours_of
from webapp.insights.curves import METRICS
from webapp.insights.dashboard import health_of
from webapp.insights.differences import MAX_RUNS, chosen_runs, differences_of
from webapp.insights.ledger import ledger_of
from webapp.insights.links import search_path
from webapp.insights.pairing import Pair, evaluation_named, pair_up
from webapp.pages.responses import paged, render_page, whole_number
from webapp.projects.scope import visible
from webapp.runs.models import Evaluation, Run
from webapp.trajectories.models import Rollout
from webapp.trajectories.reading import question_of

MAIN = ("reward_mean", "held_out")
OVERLAID = ("components", "flat_share", "entropy", "length_mean", "logprob_gap", "step_seconds")
RUNS_OFFERED = 100
SHOWN = {"worse": -1, "better": 1, "unchanged": 0}


def health(request: HttpRequest, pk: int) -> HttpResponse:
    run = get_object_or_404(Run, pk=pk, kind=Run.Kind.TRAINING)
    return render_page(request, "runs/parts/health.html", {"run": run, **health_of(run)})


def behaviours(request: HttpRequest, pk: int) -> HttpResponse:
    run = get_object_or_404(Run, pk=pk, kind=Run.Kind.TRAINING)
    rows = [(seen, seen.behaviour, search_path(run, seen.search)) for seen in behaviours_of(run)]
    return render_page(request, "runs/parts/behaviours.html", {"run": run, "rising": rows, "is_read": True})


def ledger(request: HttpRequest, pk: int) -> HttpResponse:
    run = get_object_or_404(Run, pk=pk)
    return render_page(request, "runs/parts/ledger.html", {"run": run, "ledger": ledger_of(run)})


def compare(request: HttpRequest) -> HttpResponse:
    ids = [id_ for text in request.GET.getlist("run") if (id_ := whole_number(text))]
    try:
        runs = chosen_runs(ids)
    except InvalidInput as error:
        problem = error.problems["run"] if ids else ""
        return render_page(request, "runs/compare.html", {"problem": problem}, status=400 if ids else 200)
    _tell_apart(runs)
    differences, names = differences_of(runs), {run.pk: run.name for run in runs}
    others = visible(Run.objects.exclude(pk__in=names)).order_by("-id").values_list("id", "name")
    context = {
        "runs": runs,
        "others": others[:RUNS_OFFERED] if len(runs) < MAX_RUNS else [],
        "overlaid": [
            {"id": run.pk, "name": run.name, "trains": run.kind == Run.Kind.TRAINING, "marks": _marks(run)}
            for run in runs
        ],
        "trains": any(run.kind == Run.Kind.TRAINING for run in runs),
        "main_charts": {name: METRICS[name] for name in MAIN},
        "charts": {name: METRICS[name] for name in OVERLAID},
        "more_charts": {name: metric for name, metric in METRICS.items() if name not in MAIN + OVERLAID},
        "differences": differences,
        "texts": [(text, names[text.run]) for text in differences.texts],
        **_paired(request, runs),
    }
    return render_page(request, "runs/compare.html", context)


def _tell_apart(runs: Sequence[Run]) -> None:
    """Adds the id to a name that several have, for this page alone."""
    counts = Counter(run.name for run in runs)
    for run in runs:
        if counts[run.name] > 1:
            run.name = f"{run.name} (#{run.pk})"


def _marks(run: Run) -> list[dict[str, Any]]:
    return [{"step": each.step, "text": f"{run.name}: {'; '.join(each.lines)}"} for each in run.changes.all()]


def _paired(request: HttpRequest, runs: Sequence[Run]) -> dict[str, Any]:
    evaluated = Evaluation.objects.filter(run__in=runs).order_by("step").values_list("run", "step").distinct()
    if len(evaluated) < 2:
        return {}
    choices = [
        (run.name, options)
        for run in runs
        if (
            options := [
                (f"{id_}:{step}", f"{run.name}, step {step}") for id_, step in evaluated if id_ == run.pk
            ]
        )
    ]
    # The first two runs' latest, or else the one run's first and latest.
    first, *others = (options for _, options in choices)
    before, after = (first[-1], others[0][-1]) if others else (first[0], first[-1])
    sides = {"before": request.GET.get("before", before[0]), "after": request.GET.get("after", after[0])}
    context = {"choices": choices, "sides": sides}
    try:
        pairing = pair_up(*(evaluation_named(name, side) for side, name in sides.items()))
    except InvalidInput as error:
        return {**context, "pairing_problem": " ".join(error.problems.values())}
    shown = asked if (asked := request.GET.get("show", "")) in SHOWN else "worse"
    pairs = [pair for pair in pairing.pairs if (pair.difference > 0) - (pair.difference < 0) == SHOWN[shown]]
    page = paged(request, pairs[::-1] if shown == "better" else pairs, 15)
    return {**context, "pairing": pairing, "shown": shown, "page": page, "rows": _with_replies(list(page))}


def _with_replies(pairs: list[Pair]) -> list[dict[str, Any]]:
    """Each pair with its question, and the first reply of each side."""
    groups = [group for pair in pairs for group in (pair.before_group, pair.after_group)]
    rollouts = Rollout.objects.filter(group__in=groups, index=0).only("group_id", "completion", "messages")
    first = {rollout.group_id: rollout for rollout in rollouts}
    return [
        {
            "pair": pair,
            "question": question_of(first[pair.after_group].messages),
            "messages": first[pair.after_group].messages,
            "before": first[pair.before_group].completion,
            "after": first[pair.after_group].completion,
        }
        for pair in pairs
    ]
