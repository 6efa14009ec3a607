from itertools import takewhile
from typing import Any

from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect
from django.views.decorators.cache import never_cache

from rollouts.images.content import text_of
from rollouts.images.references import hashes_in
from webapp.accounts.authentication import user_of
from webapp.jobs.models import ACTIVE, Status
from webapp.pages.responses import outcome_as_message, render_page
from webapp.runs.models import Checkpoint, Run
from webapp.serving import services
from webapp.trajectories.models import Rollout

EXAMPLES = 12


@never_cache
def playground(request: HttpRequest, pk: int) -> HttpResponse:
    checkpoint = get_object_or_404(Checkpoint.objects.select_related("run"), pk=pk)
    endpoint = checkpoint.endpoints.order_by("id").last()
    if request.method == "POST":
        with outcome_as_message(request):
            if "stop" not in request.POST:
                idle_minutes = None if "keep" in request.POST else services.IDLE_MINUTES
                services.serve(checkpoint, user=user_of(request), idle_minutes=idle_minutes)
            elif endpoint:
                services.stop_endpoint(endpoint)
        return redirect("pages:playground", pk)
    is_active = endpoint and endpoint.status in ACTIVE and not endpoint.requested
    status = endpoint.status if endpoint else ""
    context = {
        "checkpoint": checkpoint,
        "run": checkpoint.run,
        "endpoint": endpoint,
        "is_active": is_active,
        "status": status if is_active or status in ("", Status.FAILED) else Status.STOPPED,
        "url": endpoint and request.build_absolute_uri(f"/api/v1/endpoints/{endpoint.pk}/v1"),
        "examples": [] if "HX-Request" in request.headers else _examples(checkpoint.run),
    }
    return render_page(request, "serving/playground.html", context)


def _examples(run: Run) -> list[dict[str, Any]]:
    """Openings of the run's own tasks, held-out ones if it has any."""
    played = run.groups.exclude(task=None)
    groups = list(played.filter(status="evaluated").values_list("id", flat=True)[:EXAMPLES]) or list(
        played.values_list("id", flat=True)[:EXAMPLES]
    )
    examples = []
    for said in Rollout.objects.filter(group__in=groups, index=0).values_list("messages", flat=True):
        opening = list(takewhile(lambda message: message.get("role") != "assistant", said))
        contents = {str(each.get("role")): each.get("content") for each in opening}
        if "user" in contents:
            texts = {role: text_of(contents.get(role)) for role in ("system", "user")}
            examples.append({**texts, "images": hashes_in(contents["user"])})
    return examples
