"""A preflight's report, and what can be done from it."""

from collections.abc import Callable

from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_POST

from rollouts.errors import InvalidInput
from trainer.preflight.report import QUESTIONS, TITLES
from webapp.accounts.authentication import user_of
from webapp.errors import Conflict
from webapp.launching import services
from webapp.launching.outline import launch_of
from webapp.pages.responses import paged, render_page
from webapp.projects.context import listed


def preflight_list(request: HttpRequest) -> HttpResponse:
    page = paged(request, listed(request, services.preflights()))
    context = {"page": page, "is_changing": not all(each.has_ended for each in page)}
    return render_page(request, "launching/preflights.html", context)


@never_cache
def report(request: HttpRequest, pk: int) -> HttpResponse:
    preflight = get_object_or_404(services.preflights(), pk=pk)
    settings = launch_of(preflight).config
    if "lora" in settings:  # An adapter with all its defaults would read as none.
        settings["lora"]["rank"] = preflight.config["lora"]["rank"]
    context = {
        "preflight": preflight,
        "checks": [
            {**check, "title": TITLES[check["name"]], "question": QUESTIONS[check["name"]]}
            for check in preflight.checks
        ],
        "counts": {
            verdict: preflight.count(verdict) for verdict in ("failed", "warning", "passed", "skipped")
        },
        "edited": [each for each in preflight.environments.all() if each.is_outdated],
        "settings": settings,
    }
    return render_page(request, "launching/preflight.html", context)


@require_POST
def launch(request: HttpRequest, pk: int) -> HttpResponse:
    preflight, user = get_object_or_404(services.preflights(), pk=pk), user_of(request)

    def launched() -> int:
        run = services.launch_preflighted(preflight, user=user)[0]
        return run.sweep_member.sweep_id if preflight.sweep else run.pk

    return _act(request, pk, "pages:sweep" if preflight.sweep else "pages:run", launched)


@require_POST
def repeat(request: HttpRequest, pk: int) -> HttpResponse:
    preflight, user = get_object_or_404(services.preflights(), pk=pk), user_of(request)
    return _act(request, pk, "pages:preflight", lambda: services.repeat_preflight(preflight, user=user).pk)


@require_POST
def stop(request: HttpRequest, pk: int) -> HttpResponse:
    preflight = get_object_or_404(services.preflights(), pk=pk)
    return _act(request, pk, "pages:preflight", lambda: services.stop_preflight(preflight).pk)


def _act(request: HttpRequest, pk: int, page: str, action: Callable[[], int]) -> HttpResponse:
    """Goes on to the `page` of the record that `action` gives, or back to the report with what forbade it."""
    try:
        return redirect(page, action())
    except (Conflict, InvalidInput) as error:
        messages.error(request, str(error))
        return redirect("pages:preflight", pk)
