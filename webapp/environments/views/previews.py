"""The page that shows an environment's prompts as a model sees them."""

from typing import Any

from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect
from django.views.decorators.cache import never_cache

from webapp.accounts.authentication import user_of
from webapp.environments.models import Environment, PromptPreview
from webapp.environments.plain_form import PlainForm
from webapp.environments.serializers.data import PreviewSettingsSerializer
from webapp.launching.previews import start_preview
from webapp.pages.responses import problems_to, render_page

FIRST_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LABELS = {"model": "Model", "max_tokens": "Reply tokens", "context_length": "Context length"}
CHART_HEIGHT, SHORTEST_BAR = 100, 2


@never_cache
def preview(request: HttpRequest, pk: int) -> HttpResponse:
    environment = get_object_or_404(Environment.objects.select_related("current"), pk=pk)
    previews = PromptPreview.objects.filter(revision__environment=environment)
    latest = previews.select_related("revision__dataset", "revision__eval_dataset").order_by("-id").first()
    typed = {name: getattr(latest, name) for name in LABELS} if latest else {"model": FIRST_MODEL}
    form = PlainForm(PreviewSettingsSerializer, request.POST if request.method == "POST" else typed, **LABELS)
    if request.method == "POST":
        with problems_to(form.add_problems):
            start_preview(environment.revision, **form.values(), user=user_of(request))
            return redirect("pages:environment-preview", pk)
    context = {"environment": environment, "form": form, "job": latest, "parts": _parts(latest)}
    return render_page(request, "environments/preview.html", context, status=form.status)


def _parts(job: PromptPreview | None) -> list[dict[str, Any]]:
    if job is None or not job.result:
        return []
    named = [
        ("Training", job.revision.dataset, job.result["training"]),
        ("Held out", job.revision.eval_dataset, job.result["held_out"]),
    ]
    return [
        {**found, "title": title, "dataset": dataset, "bars": _bars(found["histogram"], job)}
        for title, dataset, found in named
        if found
    ]


def _bars(histogram: list[dict[str, int]], job: PromptPreview) -> list[dict[str, Any]]:
    """Each is coloured by the longest prompt that it may hold. A single row still makes a visible bar."""
    window, tallest = job.result["context_length"], max((bar["rows"] for bar in histogram), default=1)
    bars = []
    for bar in histogram:
        height = bar["rows"] and max(SHORTEST_BAR, round(CHART_HEIGHT * bar["rows"] / tallest))
        fit = (
            "too-long"
            if bar["to"] >= window
            else "cramped"
            if bar["to"] + job.max_tokens > window
            else "fits"
        )
        bars.append({**bar, "height": height, "top": CHART_HEIGHT - height, "fit": fit})
    return bars
