"""The pages that show a run's rollouts: by step, by task, by a search, and token by token."""

import bisect
import math
from collections.abc import Sequence
from typing import Any, cast

from django.db.models import Avg, F, QuerySet
from django.db.models.functions import Coalesce
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404
from django.utils.html import format_html
from django.utils.http import urlencode
from django.utils.safestring import SafeString, mark_safe

from rollouts.errors import InvalidInput
from rollouts.image_tokens import image_spans
from rollouts.traces import traces
from webapp.environments.models import Dataset
from webapp.images.templatetags.images import thumbnail
from webapp.pages.responses import paged, render_page, whole_number
from webapp.runs.models import Run, RunEnvironment
from webapp.trajectories.groups import BRIEFLY, deleted_through, with_rewards, with_siblings
from webapp.trajectories.models import Group, Rollout, RolloutImage
from webapp.trajectories.reading import shared_opening, traces_of, tree_of, turns_of
from webapp.trajectories.search.curve import IGNORED, POPULATION
from webapp.trajectories.search.excerpts import excerpts_of
from webapp.trajectories.search.filters import SPLITS, STOP_REASONS, RolloutFilters
from webapp.trajectories.search.query import Search
from webapp.trajectories.stored_calls import calls_of
from webapp.trajectories.tokens import MASKS, Token, gathered, tokens_of
from webapp.trajectories.vocabularies import speller_of

GROUPS_PER_PAGE, SIBLINGS_PER_PAGE = 20, 16
PLAYS_PER_PAGE = 10
MATCHES_PER_PAGE, IMAGES_PER_MATCH = 50, 3
EXAMPLES = {
    "A word three times in a row": {"pattern": r"\b(\w+)\W+\1\W+\1\b"},
    "The best of each group": {"best": "true"},
    "Cut off": {"stop_reason": "length"},
    "Unscored": {"unscored": "true"},
    "Empty replies": {"pattern": r"^\s*$"},
}
ALWAYS_SHOWN = {"text", "pattern"}
TOKENS_PER_PAGE, VERSION_COLOURS = 4000, 7
SHADES = {"over 90%": 0.9, "over 50%": 0.5, "over 20%": 0.2, "over 5%": 0.05, "over 1%": 0.01, "less": 0.0}
_SURPRISES = [-math.log(probability) for probability in SHADES.values() if probability]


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
    gone = None if evaluation else deleted_through(run.pk)
    context = {
        "run": run,
        "step": step,
        "evaluation": evaluation,
        "evaluations": evaluations,
        "deleted_through": gone if gone and step <= gone else None,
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
    weights = {
        each["name"] or each["kind"]: each["weight"]
        for each in environment.revision_in(group.attempt).spec["rewards"]
    }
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
        "crashes": list(rollout.crashes.items()),
        "siblings": BRIEFLY.filter(group=group),
        "is_demonstration": run.is_supervised and not group.evaluation_id,
        "traces": traces,
        "tree": tree_of(traces),
    }
    return render_page(request, "rollouts/detail.html", context)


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
    context: dict[str, Any] = {
        "run": run,
        "environment": environment,
        "index": index,
        "split": split,
        "splits": list(splits),
    }
    context["deleted_through"] = None if split == "evaluation" else deleted_through(run.pk)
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
        "page": paged(request, shown, PLAYS_PER_PAGE),
    }


def search_page(request: HttpRequest, pk: int) -> HttpResponse:
    run = get_object_or_404(Run.objects.prefetch_related("environments"), pk=pk)
    asked = {name: request.GET[name] for name in RolloutFilters.base_filters if request.GET.get(name)}
    context: dict[str, Any] = {
        "run": run,
        "asked": asked,
        "deleted_through": deleted_through(run.pk),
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
            "best": [("true", "The best"), ("false", "The others")],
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
    images: dict[int, list[str]] = {}
    uses = RolloutImage.objects.filter(rollout__in=found.ids).order_by("id")
    for rollout, sha256 in uses.values_list("rollout", "image__sha256"):
        images.setdefault(rollout, []).append(sha256)
    matches = [(each, excerpts[each.pk], images.get(each.pk, [])[:IMAGES_PER_MATCH]) for each in rollouts]
    return {"found": found, "matches": matches, "has_images": bool(images)}


def token_page(request: HttpRequest, pk: int) -> HttpResponse:
    rollout = get_object_or_404(Rollout.objects.select_related("run", "group").defer("messages"), pk=pk)
    calls, speller = calls_of(rollout), speller_of(rollout.run_id)
    chains = sorted(traces(calls)) or [[]]
    number = min(whole_number(request.GET.get("trace")) or 1, len(chains))
    tokens = list(tokens_of(calls, chains[number - 1], rollout.group.status, speller))
    versions = sorted({token.version for token in tokens if token.version is not None})
    colours = {version: place % VERSION_COLOURS for place, version in enumerate(versions)}
    spans = image_spans(calls[chains[number - 1][-1]].prompt_ids) if calls else []
    page = paged(request, gathered(tokens, spans), TOKENS_PER_PAGE)
    context = {
        "rollout": rollout,
        "run": rollout.run,
        "group": rollout.group,
        "trace": number,
        "traces": range(1, len(chains) + 1),
        "page": page,
        "count": len(tokens),
        "spans": _spans([token for token, _ in page], colours),
        "details": {"tokens": [{**token._asdict(), "count": count} for token, count in page], "masks": MASKS},
        "is_spelled": speller is not None,
        "shades": SHADES,
        "masks": MASKS,
        "versions": colours,
    }
    return render_page(request, "rollouts/tokens.html", context)


def _spans(tokens: Sequence[Token], colours: dict[int, int]) -> SafeString:
    """A template's loop over thousands of tokens would take ten times as long."""

    def span(token: Token) -> str:
        classes = token.mask
        if token.image:
            return format_html('<span class="{} image">{}</span>', classes, thumbnail(token.image))
        if token.logprob is not None and token.version is not None:
            classes += f" shade-{bisect.bisect(_SURPRISES, -token.logprob)} hue-{colours[token.version]}"
        ends_line = " breaks" if token.text.startswith("\n") else ""
        return format_html('<span class="{}{}">{}</span>', classes, ends_line, token.text)

    return mark_safe("".join(map(span, tokens)))
