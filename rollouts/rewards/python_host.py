"""The side of a Python reward that runs in the sandbox, beside the user's code."""

import inspect
import math
from dataclasses import asdict
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any

from rollouts.redaction import shortened
from rollouts.rewards.printing import divert_printing
from rollouts.sandbox.images import with_openable_urls
from rollouts.sandbox.values import awaited, json_values
from rollouts.types import Score

MAX_REWARD = 1e30
ROLLOUT_ARGUMENTS = ("completion", "task", "messages", "rollout")
BATCH_ARGUMENTS = ("completions", "prompts", "completion_ids", "trainer_state", "log_extra", "log_metric")


class Host:
    def __init__(
        self, module: ModuleType, function: str, keywords: dict[str, Any], printed_to: str | None = None
    ) -> None:
        self._printed_to = printed_to
        self._function = getattr(module, function)
        self._keywords = keywords
        self._parameters = inspect.signature(self._function).parameters
        self._takes_any = any(each.kind is each.VAR_KEYWORD for each in self._parameters.values())
        self._batched = bool({"completions", "completion_ids"} & set(self._parameters))

    def describe(self) -> dict[str, bool]:
        return {"batched": self._batched}

    def score(
        self, task: dict[str, Any], rollouts: list[dict[str, Any]], progress: Any, images: dict[str, str]
    ) -> list[Any]:
        task = with_openable_urls(task, images)
        rollouts = with_openable_urls(rollouts, images) if images else rollouts
        if self._printed_to:
            divert_printing(Path(self._printed_to))
        if self._batched:
            scores = self._score_batch(task, rollouts, progress)
        else:
            scores = [self._score_one(task, rollout) for rollout in rollouts]
        return [json_values(asdict(score)) for score in scores]

    def _score_one(self, task: dict[str, Any], rollout: dict[str, Any]) -> Score:
        return checked_score(
            self._call(
                task,
                completion=rollout["completion"],
                task=task,
                messages=rollout["messages"],
                rollout=SimpleNamespace(**rollout["summary"]),
            )
        )

    def _score_batch(
        self, task: dict[str, Any], rollouts: list[dict[str, Any]], progress: Any
    ) -> list[Score]:
        """Calls the function as TRL's GRPOTrainer would, with the group as the batch."""
        columns: dict[str, list[Any]] = {}
        metrics: dict[str, float] = {}
        values = self._call(
            {column: [value] * len(rollouts) for column, value in task.items()},
            prompts=[rollout["trl_prompt"] for rollout in rollouts],
            completions=[rollout["trl_completion"] for rollout in rollouts],
            completion_ids=[rollout["summary"]["output_ids"] for rollout in rollouts],
            trainer_state=SimpleNamespace(**progress),
            log_extra=lambda column, values: columns.update({str(column): list(values)}),
            log_metric=lambda name, value: metrics.update({_printable(name): float(value)}),
        )
        if isinstance(values, str) or not hasattr(values, "__len__") or len(values) != len(rollouts):
            raise TypeError(f"expected a list of {len(rollouts)} rewards, got {shortened(repr(values), 80)}")
        scores = [checked_score(value) for value in values]
        for index, score in enumerate(scores):
            score.notes = {column: cells[index] for column, cells in columns.items() if index < len(cells)}
            score.metrics = {name: value for name, value in metrics.items() if math.isfinite(value)}
        return scores

    def _call(self, columns: dict[str, Any], /, **arguments: Any) -> Any:
        offered = {**columns, **arguments, **self._keywords}
        wanted = {
            name: value for name, value in offered.items() if self._takes_any or name in self._parameters
        }
        return awaited(self._function(**wanted))


def _printable(name: Any) -> str:
    """A metric's name becomes a key in Postgres's JSON, which refuses NUL and lone surrogates."""
    return "".join(each if each.isprintable() else "\ufffd" for each in str(name))


def checked_score(value: Any) -> Score:
    """From a number, None, or `{"reward": ..., "turn_rewards": [...]}`."""
    if not isinstance(value, dict) or "turn_rewards" not in value:
        return _checked_number(value)
    turns = value["turn_rewards"]
    if value.keys() - {"reward", "turn_rewards"} or not isinstance(turns, list | tuple):
        return Score(error='It may return only "reward", a number, and "turn_rewards", a list of numbers.')
    parts = [_checked_number(each) for each in (value.get("reward"), *turns)]
    if failed := next((part for part in parts if part.error), None):
        return failed
    values = [part.value for part in parts if part.value is not None]
    return Score(math.fsum(values), turns=[part.value for part in parts[1:]]) if values else Score()


def _checked_number(value: Any) -> Score:
    if value is None:
        return Score()
    if not hasattr(value, "__float__") or isinstance(value, str):
        return Score(error=f"It returned {shortened(repr(value), 80)}, which is not a number or None.")
    number = float(value)
    if not math.isfinite(number) or abs(number) > MAX_REWARD:
        return Score(error=f"It returned {number}, which is not a usable reward.")
    return Score(number)
