"""Saves the matches of a search of stored rollouts as a dataset of demonstrations."""

import time
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from django.db.models import Prefetch
from django.utils.http import urlencode

from rollouts import types
from rollouts.chat.call_filter import CallFilter
from rollouts.errors import InvalidInput, TooLarge
from webapp.accounts.models import User
from webapp.curation.conversations import columns_of, rows_of, within_limit
from webapp.curation.held_out import held_out_rows
from webapp.environments.models import Dataset, Environment
from webapp.environments.services import saved_with_rows
from webapp.errors import MAX_NAME_LENGTH, checked_name
from webapp.runs.models import RunEnvironment
from webapp.trajectories.models import Call, Rollout
from webapp.trajectories.search.filters import AllRolloutFilters
from webapp.trajectories.search.limits import TooSlow
from webapp.trajectories.search.query import Search

MAX_ROLLOUTS, MAX_SEARCH_SECONDS, LOADED_AT_ONCE = 20_000, 30, 500
OWN_TOOLS = ("single_turn", "tools")
"""The providers whose tools a run knows without a `tools` column."""
LEFT_OUT = {
    "held_out": "of held-out tasks",
    "no_reply": "without a whole reply to learn from",
    "no_tools": "stored by an earlier release, without the schemas of their tools",
}
_READ = ("parent", "trained", "is_turn", "finish_reason", "messages", "tools")
_CALLS = Call.objects.only("rollout", *_READ).order_by("index")


@dataclass(frozen=True)
class Saved:
    dataset: Dataset
    rollouts: int
    left_out: dict[str, int]
    """Matches that gave no row, by a key of `LEFT_OUT`."""


def matches_in(environment: Environment, search: Mapping[str, Any]) -> list[int]:
    if unknown := sorted(search.keys() - AllRolloutFilters.base_filters.keys()):
        raise InvalidInput({f"search.{name}": "There is no such filter." for name in unknown[:20]})
    played = Rollout.objects.filter(group__environment__revision__environment=environment)
    try:
        query = Search(search, among=played)
    except InvalidInput as error:
        raise InvalidInput({f"search.{name}": text for name, text in error.problems.items()}) from None
    deadline, found = time.monotonic() + MAX_SEARCH_SECONDS, query.find(MAX_ROLLOUTS)
    ids = found.ids
    while found.next is not None and len(ids) <= MAX_ROLLOUTS:
        if time.monotonic() > deadline:
            raise TooSlow({"search": f"It took over {MAX_SEARCH_SECONDS} s. Narrow it to some steps."})
        found = query.find(MAX_ROLLOUTS + 1 - len(ids), found.next)
        ids += found.ids
    if len(ids) > MAX_ROLLOUTS:
        raise TooLarge({"search": f"It has more than the limit of {MAX_ROLLOUTS:,} matches. Narrow it."})
    if not ids:
        raise InvalidInput({"search": f"No rollout of '{environment.name}' matches."})
    return ids


def save_search(
    environment: Environment, *, search: Mapping[str, Any], user: User, name: str = "", held_out: bool = False
) -> Saved:
    """`held_out` lets in the rollouts of held-out tasks."""
    name, ids = dataset_name(name, environment), matches_in(environment, search)
    left_out: Counter[str] = Counter()
    rows = within_limit(_rows(environment, ids, held_out, left_out), "search")
    if not rows:
        raise InvalidInput({"search": f"No match can be saved: {described(left_out)}."})
    asked = urlencode({key: value for key, value in search.items() if value is not None})
    dataset = Dataset(
        project_id=environment.project_id,
        name=name,
        created_by=user,
        columns=columns_of(rows),
        origin=f"Rollouts of {environment.name}{', held-out ones included' * held_out}: {asked or 'all'}",
    )
    return Saved(saved_with_rows(dataset, rows), len(ids) - left_out.total(), dict(left_out))


def dataset_name(name: str, environment: Environment) -> str:
    ending = " (demonstrations)"
    return checked_name(name.strip() or environment.name[: MAX_NAME_LENGTH - len(ending)] + ending)


def described(left_out: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} {LEFT_OUT[why]}" for why, count in left_out.items())


def _rows(
    environment: Environment, ids: list[int], held_out: bool, left_out: Counter[str]
) -> Iterator[types.Row]:
    matches = Rollout.objects.filter(pk__in=ids)
    parts: dict[tuple[int, bool], list[int]] = {}
    for id_, played_id, evaluation in matches.order_by("id").values_list(
        "id", "group__environment", "group__evaluation"
    ):
        parts.setdefault((played_id, evaluation is not None), []).append(id_)
    for (played_id, is_evaluation), own in parts.items():
        played = RunEnvironment.objects.get(pk=played_id)
        dataset = played.held_out if is_evaluation else played.dataset
        # An evaluation of an environment that holds nothing out plays its training tasks.
        if dataset is None or (is_evaluation and played.eval_dataset_id and not held_out):
            left_out["held_out"] += len(own)
            continue
        barred = set() if held_out else held_out_rows(dataset, environment.revision)
        spec = played.revision.spec
        train_calls = CallFilter.model_validate(spec.get("train_calls", {}))
        for rollout, task in _with_tasks(own, dataset):
            rows = list(rows_of(task, calls := _calls(rollout, train_calls)))
            if rollout.group.task in barred:
                left_out["held_out"] += 1
            elif not rows:
                left_out["no_reply"] += 1
            elif calls[0].tools is None and rollout.tools and spec["provider"]["kind"] not in OWN_TOOLS:
                left_out["no_tools"] += 1
            else:
                yield from rows
    left_out += Counter(no_reply=len(ids) - sum(map(len, parts.values())))  # Deleted since they were found.


def _with_tasks(ids: list[int], dataset: Dataset) -> Iterator[tuple[Rollout, types.Row]]:
    rollouts = Rollout.objects.select_related("group").only("tools", "group__task").order_by("id")
    for start in range(0, len(ids), LOADED_AT_ONCE):
        some = rollouts.filter(pk__in=ids[start : start + LOADED_AT_ONCE])
        loaded = list(some.prefetch_related(Prefetch("calls", _CALLS)))
        indices = {each.group.task or 0 for each in loaded}
        tasks: dict[Any, Any] = dict(dataset.tasks.filter(index__in=indices).values_list("index", "data"))
        yield from ((each, tasks[each.group.task]) for each in loaded)


def _calls(rollout: Rollout, train_calls: CallFilter) -> list[types.Call]:
    """Without their ids."""
    calls = [
        types.Call([], [], [], [], **{name: getattr(row, name) for name in _READ})
        for row in rollout.calls.all()
    ]
    if any(call.trained for call in calls):
        return calls
    # An evaluation or a replaced group marks no call as trained, and 0.1 marked every call as a turn.
    for call in filter(lambda call: call.is_turn and call.messages, calls):
        first = call
        while first.parent is not None:
            first = calls[first.parent]
        is_side_call = train_calls.is_side_call([*first.messages[:1], *call.messages[:-1]], first.tools or [])
        call.trained = not is_side_call and bool(
            call.messages[-1].get("tool_calls") or not train_calls.need_tool_call
        )
    return calls
