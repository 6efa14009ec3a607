"""Parts of the run page, which it fetches again as the run goes on."""

from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404

from webapp.insights.dashboard import health_of
from webapp.insights.ledger import ledger_of
from webapp.pages.responses import render_page
from webapp.runs.models import Run


def health(request: HttpRequest, pk: int) -> HttpResponse:
    run = get_object_or_404(Run, pk=pk, kind=Run.Kind.TRAINING)
    return render_page(request, "runs/parts/health.html", {"run": run, **health_of(run)})


def ledger(request: HttpRequest, pk: int) -> HttpResponse:
    run = get_object_or_404(Run, pk=pk)
    return render_page(request, "runs/parts/ledger.html", {"run": run, "ledger": ledger_of(run)})
