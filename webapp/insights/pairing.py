"""Two evaluations, task by task. Pairing takes the tasks' own difficulty out of the interval."""

import functools
import hashlib
import json
import math
import re
from dataclasses import dataclass
from datetime import datetime
from statistics import fmean
from typing import Any

from django.db.models import Avg

from rollouts.errors import InvalidInput
from trainer.metrics.intervals import student_interval
from webapp.environments.models import Dataset, Task
from webapp.projects.scope import visible
from webapp.runs.models import Evaluation, RunEnvironment

FEWEST_CHANGED = 6
"""With fewer, even all of them going one way could be chance at the 5% level."""


@dataclass(frozen=True)
class Pair:
    environment: str
    task: int
    before: float
    after: float
    difference: float
    before_group: int
    after_group: int


@dataclass(frozen=True)
class Pairing:
    tasks: int
    unpaired: int
    """Tasks that only one of the evaluations scored."""
    before_mean: float
    after_mean: float
    difference: float
    low: float | None
    high: float | None
    verdict: str
    reason: str
    better: int
    worse: int
    unchanged: int
    caveats: list[str]
    pairs: list[Pair]
    """Worst first."""

    @property
    def is_too_few(self) -> bool:
        """If so its interval is not to be trusted."""
        return self.better + self.worse < FEWEST_CHANGED


def evaluation_named(name: str, field: str) -> Evaluation:
    """`name` is `RUN:STEP`."""
    if not (match := re.fullmatch("([0-9]{1,18}):([0-9]{1,9})", name)):
        raise InvalidInput({field: "Name an evaluation as RUN:STEP, such as 12:40."})
    run, step = map(int, match.groups())
    found = (
        visible(Evaluation.objects.filter(run=run, step=step))
        .select_related("run")
        .order_by("attempt")
        .last()
    )
    if not found:
        raise InvalidInput({field: f"Run {run} has no evaluation at step {step}."})
    return found


def pair_up(before: Evaluation, after: Evaluation) -> Pairing:
    if not (matched := _matched(before, after)):
        raise InvalidInput(
            {"after": "These evaluations played different datasets, so no tasks can be paired."}
        )
    old, new = _results(before), _results(after)
    counterpart = {earlier.pk: later for earlier, later in matched}
    pairs = []
    for (pinned, task), (old_group, was) in old.items():
        if not (later := counterpart.get(pinned)) or (later.pk, task) not in new:
            continue
        new_group, now = new[later.pk, task]
        # A mean of the same rewards in another order may differ in its last digit.
        difference = 0.0 if math.isclose(was, now) else now - was
        pairs.append(Pair(later.name, task, was, now, difference, old_group, new_group))
    if not pairs:
        raise InvalidInput({"after": "No task was scored in both evaluations."})
    pairs.sort(key=lambda pair: (pair.difference, pair.environment, pair.task))
    differences = [pair.difference for pair in pairs]
    better, worse = sum(each > 0 for each in differences), sum(each < 0 for each in differences)
    low, high = student_interval(differences) if len(pairs) > 1 else (None, None)
    verdict, reason = _verdict(low, high, better + worse)
    caveats = []
    if any(_scoring(earlier) != _scoring(later) for earlier, later in matched):
        caveats.append("Their rewards differ, so a change may be the reward's and not the model's.")
    if any(_setting(earlier) != _setting(later) for earlier, later in matched):
        caveats.append("Their prompts or providers differ.")
    if _sampling(before) != _sampling(after):
        caveats.append("They were sampled with different settings.")
    return Pairing(
        tasks=len(pairs),
        unpaired=len(old) + len(new) - 2 * len(pairs),
        before_mean=fmean(pair.before for pair in pairs),
        after_mean=fmean(pair.after for pair in pairs),
        difference=fmean(differences),
        low=low,
        high=high,
        verdict=verdict,
        reason=reason,
        better=better,
        worse=worse,
        unchanged=len(pairs) - better - worse,
        caveats=caveats,
        pairs=pairs,
    )


def _verdict(low: float | None, high: float | None, changed: int) -> tuple[str, str]:
    if low is None or high is None or changed < FEWEST_CHANGED:
        few = f"Only {changed} task{'s' * (changed > 1)} changed" if changed else "No task changed"
        return "unclear", f"{few}. It takes {FEWEST_CHANGED} to rule out chance."
    if low > 0 or high < 0:
        return "better" if low > 0 else "worse", "The interval excludes 0."
    return "unclear", "The interval includes 0."


def _matched(before: Evaluation, after: Evaluation) -> list[tuple[RunEnvironment, RunEnvironment]]:
    """Environments with the same held-out rows. Where several have them, each goes with itself if it can."""
    earlier, later = (
        list(each.run.environments.select_related("revision", "dataset", "eval_dataset"))
        for each in (before, after)
    )
    candidates = [
        (one, other) for one in earlier for other in later if _same_rows(one.held_out, other.held_out)
    ]
    candidates.sort(
        key=lambda pair: (
            pair[0].revision.environment_id != pair[1].revision.environment_id,
            _setting(pair[0]) != _setting(pair[1]),
        )
    )
    matched: list[tuple[RunEnvironment, RunEnvironment]] = []
    for one, other in candidates:
        if all(one != first and other != second for first, second in matched):
            matched.append((one, other))
    return matched


def _same_rows(one: Dataset | None, other: Dataset | None) -> bool:
    """Every `coppice run` uploads its files anew, and every run stores its own copy of a provider's tasks."""
    if not (one and other) or one.row_count != other.row_count:
        return False
    return one == other or _digest(one.pk, one.created_at) == _digest(other.pk, other.created_at)


@functools.lru_cache(maxsize=1024)
def _digest(dataset: int, _created_at: datetime) -> str:
    """A dataset never changes."""
    digest = hashlib.sha256()
    for row in (
        Task.objects.filter(dataset=dataset).order_by("index").values_list("data", flat=True).iterator()
    ):
        digest.update(json.dumps(row).encode())
    return digest.hexdigest()


def _results(evaluation: Evaluation) -> dict[tuple[int, int], tuple[int, float]]:
    """Each scored task's group and mean reward, by its environment and index."""
    groups = evaluation.groups.values_list("environment", "task", "id").annotate(mean=Avg("rollouts__reward"))
    return {(pinned, task): (id_, mean) for pinned, task, id_, mean in groups if mean is not None}


def _setting(pinned: RunEnvironment) -> list[Any]:
    return [pinned.revision.spec["prompt"], pinned.revision.spec["provider"], *_files(pinned)]


def _scoring(pinned: RunEnvironment) -> list[Any]:
    return [*(reward for reward in pinned.revision.spec["rewards"] if reward["weight"]), *_files(pinned)]


def _files(pinned: RunEnvironment) -> list[Any]:
    return [pinned.revision.spec.get(name) or None for name in ("files", "files_archive")]


def _sampling(evaluation: Evaluation) -> list[Any]:
    config = evaluation.run.config
    max_tokens = config["eval"]["max_tokens"] or config.get("sampling", {}).get("max_tokens", 256)
    return [max_tokens, *(config["eval"][name] for name in ("temperature", "top_p", "top_k"))]
