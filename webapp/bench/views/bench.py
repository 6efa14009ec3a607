"""The reward bench, and the parts of it that its script fetches."""

from typing import Any

from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect
from django.urls import reverse
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_POST

from rollouts.errors import InvalidInput
from webapp.accounts.authentication import user_of
from webapp.bench.forms import BenchForm
from webapp.bench.models import Trial
from webapp.bench.trials import dataset_of
from webapp.environments.models import Dataset, Environment
from webapp.pages.responses import problems_to, render_page, whole_number
from webapp.pages.schema_forms import flatten

TRIAL = "bench/trial.html"


def bench(request: HttpRequest, pk: int) -> HttpResponse:
    environment = get_object_or_404(Environment, pk=pk)
    if request.method != "POST":
        asked = {name: request.GET[name] for name in ("task", "run", "step") if name in request.GET}
        source = "stored" if "run" in asked else "typed"
        rewards = flatten(environment.revision.spec["rewards"], "rewards")
        form = BenchForm({**rewards, **asked, "source": source, "probe": "on"}, environment)
    else:
        form = BenchForm(request.POST, environment)
        with problems_to(form.add_problems):
            return _save(request, form)
    context = {"environment": environment, "form": form, **_task(form.dataset, form.own["task"].text)}
    return render_page(request, "bench/bench.html", context, status=400 if form.troubled else 200)


def _save(request: HttpRequest, form: BenchForm) -> HttpResponse:
    before, after = form.environment.revision.number, form.save(user_of(request)).revision.number
    if after == before:
        messages.info(request, f"The rewards are those of revision {before}, so there was nothing to save.")
    else:
        messages.success(request, f"Saved as revision {after}. Runs keep the revision that they began with.")
    if "rescore" in request.POST and form.run:
        return redirect(
            reverse("pages:rescore-new", args=[form.run.pk], query={"environment": form.environment.pk})
        )
    return redirect(request.get_full_path())


def task(request: HttpRequest, pk: int) -> HttpResponse:
    dataset = dataset_of(get_object_or_404(Environment, pk=pk))
    return render_page(request, "bench/task.html", _task(dataset, request.GET.get("task", "")))


def _task(dataset: Dataset | None, typed: str) -> dict[str, Any]:
    index = whole_number(typed.strip() or "0")
    row = dataset.tasks.filter(index=index).first() if dataset and index is not None else None
    return {"dataset": dataset, "row": row}


@require_POST
def try_rewards(request: HttpRequest, pk: int) -> HttpResponse:
    form = BenchForm(request.POST, get_object_or_404(Environment, pk=pk))
    try:
        return render_page(request, TRIAL, {"trial": form.start_trial(user_of(request))})
    except InvalidInput as error:  # Part of the trial's answer, and no failure of the request.
        return render_page(request, TRIAL, {"problems": error.problems})


@never_cache
def trial(request: HttpRequest, pk: int) -> HttpResponse:
    return render_page(request, TRIAL, {"trial": get_object_or_404(Trial, pk=pk)})
