from typing import Any, cast

from django.db.models import F
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404

from webapp.pages.responses import paged, render_page, whole_number
from webapp.runs.models import Run, RunEnvironment
from webapp.trajectories.groups import BRIEFLY, with_rewards, with_siblings
from webapp.trajectories.models import Group, Rollout
from webapp.trajectories.reading import shared_opening, traces_of, tree_of, turns_of

GROUPS_PER_PAGE, SIBLINGS_PER_PAGE = 20, 16


def rollout_list(request: HttpRequest, pk: int) -> HttpResponse:
    """The groups of `?step=N`, `?eval_step=N` or `?evaluation=ID`. Without any, the newest that the run has."""
    run = get_object_or_404(Run.objects.prefetch_related("environments"), pk=pk)
    evaluations, step = list(run.evaluations.order_by("-step")), whole_number(request.GET.get("step"))
    evaluation = evaluations[0] if evaluations and step is None and not run.step else None
    if "evaluation" in request.GET:
        evaluation = get_object_or_404(run.evaluations, pk=whole_number(request.GET["evaluation"]))
    elif "eval_step" in request.GET:
        wanted = whole_number(request.GET["eval_step"])
        if not (evaluation := next((each for each in evaluations if each.step == wanted), None)):
            raise Http404
    step = run.step if step is None else step
    groups = evaluation.groups.all() if evaluation else run.groups.filter(step=step)
    shown = with_siblings(groups.select_related("environment").order_by("id"))
    context = {
        "run": run,
        "step": step,
        "evaluation": evaluation,
        "evaluations": evaluations,
        "query": f"eval_step={evaluation.step}" if evaluation else f"step={step}",
        "page": paged(request, shown, GROUPS_PER_PAGE),
    }
    return render_page(request, "rollouts/list.html", context)


def group_detail(request: HttpRequest, pk: int) -> HttpResponse:
    """Siblings side by side, best first, under the messages that they all begin with."""
    group = get_object_or_404(with_rewards(Group.objects.select_related("run", "environment")), pk=pk)
    ranked = group.rollouts.order_by(F("reward").desc(nulls_last=True), "index")
    page = paged(request, ranked, SIBLINGS_PER_PAGE)
    opening = shared_opening([each.messages for each in page])
    context: dict[str, Any] = {
        "group": group,
        "run": group.run,
        "page": page,
        "opening": opening,
        "siblings": [(each, turns_of(each.messages)[len(opening) :]) for each in page],
    }
    return render_page(request, "rollouts/group.html", context)


def rollout_detail(request: HttpRequest, pk: int) -> HttpResponse:
    rollout = get_object_or_404(
        Rollout.objects.select_related("group__run", "group__environment__revision"), pk=pk
    )
    group, run = rollout.group, rollout.group.run
    environment = cast(RunEnvironment, group.environment)  # A group with rollouts has been played.
    dataset = environment.held_out if group.evaluation_id else environment.dataset
    task = dataset.tasks.filter(index=group.task).first() if dataset and group.task is not None else None
    weights = {each["name"] or each["kind"]: each["weight"] for each in environment.revision.spec["rewards"]}
    traces = traces_of(rollout)
    context = {
        "rollout": rollout,
        "group": group,
        "run": run,
        "environment": environment,
        "dataset": dataset,
        "task": task,
        "scores": [
            {**score, "name": name, "weight": weights.get(name)} for name, score in rollout.scores.items()
        ],
        "siblings": BRIEFLY.filter(group=group),
        "traces": traces,
        "tree": tree_of(traces),
    }
    return render_page(request, "rollouts/detail.html", context)
