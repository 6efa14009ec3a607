"""The reward bench with the parts of it that its script fetches, and the pages that rescore a run and fork it."""

from contextlib import suppress
from typing import Any

from django.contrib import messages
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect
from django.urls import reverse
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_POST

from rollouts.errors import InvalidInput
from webapp.accounts.authentication import user_of
from webapp.bench.comparison import Change, groups_of, summary_of, with_replies
from webapp.bench.forms import BenchForm, ForkForm, RescoreForm
from webapp.bench.models import Rescore, Trial
from webapp.bench.repair import resume_repaired, stop_rescore
from webapp.bench.trials import MAX_ANSWER, dataset_of
from webapp.environments.models import Dataset, Environment
from webapp.errors import Conflict
from webapp.jobs.models import Status
from webapp.launching.next_steps import has_steps_left
from webapp.pages.edits import Edit, EditConflict
from webapp.pages.responses import outcome_as_message, paged, problems_to, render_page, whole_number
from webapp.pages.schema_forms import flatten
from webapp.runs.models import Checkpoint, Run

TRIAL = "bench/trial.html"
GROUPS_PER_PAGE = 12
SUBJECT = ("source", "task", "answer", "run", "step", "probe")
KEPT_SUBJECT = "bench_subject"


def bench(request: HttpRequest, pk: int) -> HttpResponse:
    environment = get_object_or_404(Environment, pk=pk)
    edit = Edit(environment, lambda each: {"rewards": each.revision.spec["rewards"]}, request.POST)
    if request.method != "POST":
        form = BenchForm(
            _saved_texts(environment) | _subject(request), environment, came_from=request.GET.get("run")
        )
    else:
        form = BenchForm(request.POST, environment, came_from=request.GET.get("run"))
        with problems_to(form.add_problems), suppress(EditConflict):
            with edit.saving({"rewards": form.rewards.value()}):
                _save(request, form)
            return _after_saving(request, form)
    context = {"environment": environment, "form": form, "edit": edit, "run": form.origin}
    context |= {"may_resume": _may_resume(form.origin), **_task(form.dataset, form.own["task"].text)}
    status = 409 if edit.has_conflict else 400 if form.troubled else 200
    return render_page(request, "bench/bench.html", context, status=status)


def _saved_texts(environment: Environment) -> dict[str, str]:
    return flatten(environment.revision.spec["rewards"], "rewards")


def _subject(request: HttpRequest) -> dict[str, str]:
    """What to try the rewards on: as it was before the save that has led here, or as the address says."""
    path, kept = request.session.pop(KEPT_SUBJECT, ("", {}))
    if path == request.get_full_path():
        return dict(kept)
    asked = {name: request.GET[name] for name in ("source", "task", "run", "step") if name in request.GET}
    return {"source": "stored" if "run" in asked else "typed", "probe": "on", **asked}


def _may_resume(run: Run | None) -> bool:
    if not run or run.kind != Run.Kind.TRAINING or run.why_not_resumable:
        return False
    return run.status in (Status.PAUSED, Status.FAILED) and has_steps_left(run)


def _save(request: HttpRequest, form: BenchForm) -> None:
    before, after = form.environment.revision.number, form.save(user_of(request)).revision.number
    if after == before:
        messages.info(request, f"The rewards are those of revision {before}, so there was nothing to save.")
    else:
        messages.success(request, f"Saved as revision {after}. A run takes it only if it is resumed with it.")


def _after_saving(request: HttpRequest, form: BenchForm) -> HttpResponse:
    if "rescore" in request.POST and form.run:
        return redirect(
            reverse("pages:rescore-new", args=[form.run.pk], query={"environment": form.environment.pk})
        )
    if "resume" in request.POST and (run := form.origin):
        with outcome_as_message(request, "The run is resumed with these rewards."):
            resume_repaired(run, form.environment, user=user_of(request))
        return redirect("pages:run", run.pk)
    subject = {name: request.POST[name][:MAX_ANSWER] for name in SUBJECT if name in request.POST}
    request.session[KEPT_SUBJECT] = request.get_full_path(), subject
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


def new_rescore(request: HttpRequest, pk: int) -> HttpResponse:
    run, asked = get_object_or_404(Run, pk=pk), whole_number(request.GET.get("environment"))
    uses = list(run.environments.select_related("revision__environment__current"))
    played = next((use for use in uses if use.revision.environment_id == asked), uses[0])
    form = RescoreForm(request.POST, played)
    if is_sent := request.method == "POST":
        with problems_to(form.add_problems):
            return redirect("pages:rescore", run.pk, form.start(user_of(request)).pk)
    earlier = paged(request, run.rescores.select_related("revision", "played").order_by("-id"))
    context = {"run": run, "uses": uses, "played": played, "form": form, "page": earlier}
    return render_page(request, "bench/new_rescore.html", context, status=400 if is_sent else 200)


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
