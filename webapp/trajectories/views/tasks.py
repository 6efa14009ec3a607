from typing import Any

from django.db.models import Avg, F, QuerySet
from django.db.models.functions import Coalesce
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404

from webapp.environments.models import Dataset
from webapp.pages.responses import paged, render_page, whole_number
from webapp.runs.models import Run
from webapp.trajectories.groups import with_siblings
from webapp.trajectories.models import Group, Rollout

GROUPS_PER_PAGE = 10


def task_page(request: HttpRequest, pk: int, index: int) -> HttpResponse:
    """An index names one row to train on and another that is held out, unless both are of one dataset."""
    run = get_object_or_404(Run.objects.prefetch_related("environments"), pk=pk)
    position = whole_number(request.GET.get("environment", "0"))
    environment = get_object_or_404(
        run.environments.select_related("dataset", "eval_dataset"), position=position
    )
    groups = run.groups.filter(environment=environment, task=index).annotate(at=Coalesce("step", "version"))
    trained, held_out = groups.filter(evaluation=None), groups.exclude(evaluation=None)
    splits = {"training": (environment.dataset, trained), "evaluation": (environment.held_out, held_out)}
    if environment.dataset == environment.held_out:
        splits = {"": (environment.dataset, groups)}
    splits = {name: split for name, split in splits.items() if split[0] and index < split[0].row_count}
    if not splits:
        raise Http404
    split = request.GET.get("split", "")
    if split not in splits:
        split = next((name for name, (_, found) in splits.items() if found.exists()), next(iter(splits)))
    context = {"run": run, "environment": environment, "index": index, "split": split, "splits": list(splits)}
    return render_page(request, "rollouts/task.html", context | _history(request, index, *splits[split]))


def _history(
    request: HttpRequest, index: int, dataset: Dataset | None, groups: QuerySet[Any]
) -> dict[str, Any]:
    placed = groups.exclude(step=None, evaluation=None)
    rewards = Rollout.objects.filter(group__in=placed.values("pk")).values(
        step=Coalesce("group__step", "group__version"), evaluation=F("group__evaluation")
    )
    shown: QuerySet[Group] = with_siblings(groups.order_by("-at", "-id"))
    return {
        "dataset": dataset,
        "task": dataset.tasks.filter(index=index).first() if dataset else None,
        "points": list(rewards.annotate(mean=Avg("reward")).order_by("step")),
        "page": paged(request, shown, GROUPS_PER_PAGE),
    }
