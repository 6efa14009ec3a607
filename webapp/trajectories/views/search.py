from typing import Any

from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404
from django.utils.http import urlencode

from rollouts.errors import InvalidInput
from webapp.pages.responses import render_page, whole_number
from webapp.runs.models import Run
from webapp.trajectories.groups import BRIEFLY
from webapp.trajectories.models import Group
from webapp.trajectories.search.curve import IGNORED, POPULATION
from webapp.trajectories.search.excerpts import excerpts_of
from webapp.trajectories.search.filters import SPLITS, STOP_REASONS, RolloutFilters
from webapp.trajectories.search.query import Search

MATCHES_PER_PAGE = 50
EXAMPLES = {
    "A word three times in a row": {"pattern": r"\b(\w+)\W+\1\W+\1\b"},
    "Cut off": {"stop_reason": "length"},
    "Unscored": {"unscored": "true"},
    "Empty replies": {"pattern": r"^\s*$"},
}
ALWAYS_SHOWN = {"text", "pattern"}


def search_page(request: HttpRequest, pk: int) -> HttpResponse:
    run = get_object_or_404(Run.objects.prefetch_related("environments"), pk=pk)
    asked = {name: request.GET[name] for name in RolloutFilters.base_filters if request.GET.get(name)}
    context: dict[str, Any] = {
        "run": run,
        "asked": asked,
        "query": urlencode(asked),
        "has_filters": bool(asked.keys() - ALWAYS_SHOWN),
        "has_curve": run.kind == Run.Kind.TRAINING and bool(asked.keys() - {*IGNORED, *POPULATION}),
        "oldest_first": request.GET.get("order") == "oldest",
        "examples": [(label, urlencode(example)) for label, example in EXAMPLES.items()],
        "choices": {
            "stop_reason": STOP_REASONS,
            "split": SPLITS,
            "status": [choice for choice in Group.Status.choices if choice[0] not in ("open", "lost")],
            "unscored": [("false", "Scored"), ("true", "Unscored")],
            "position": [(str(each.position), each.name) for each in run.environments.all()],
        },
    }
    try:
        context |= _results(Search(asked, run.pk), request, newest_first=not context["oldest_first"])
    except InvalidInput as error:
        context["problems"] = error.problems
    return render_page(request, "rollouts/search.html", context, status=400 if "problems" in context else 200)


def _results(search: Search, request: HttpRequest, *, newest_first: bool) -> dict[str, Any]:
    found = search.find(MATCHES_PER_PAGE, whole_number(request.GET.get("after")), newest_first=newest_first)
    rows = BRIEFLY.filter(pk__in=found.ids).select_related("group__environment")
    rollouts = list(rows.order_by("-id" if newest_first else "id"))
    excerpts = excerpts_of(search, rollouts)
    return {"found": found, "matches": [(each, excerpts[each.pk]) for each in rollouts]}
