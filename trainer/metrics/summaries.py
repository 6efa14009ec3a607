"""Summaries of rollouts and of a step's time. `trainer.metrics.names` says what each means."""

import resource
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Sequence
from statistics import fmean
from typing import Any

import torch

from rollouts.crashes import MAX_CAUSES, crash_counts
from rollouts.traces import traces
from rollouts.types import Group, Rollout
from trainer.algorithm.advantages import spread
from trainer.algorithm.batch import Batch


def mean(values: Iterable[float | None]) -> float | None:
    present = [value for value in values if value is not None]
    return fmean(present) if present else None


def rollout_metrics(rollouts: Sequence[Rollout]) -> dict[str, Any]:
    components: dict[str, list[float | None]] = defaultdict(list)
    logged: dict[str, list[float]] = defaultdict(list)
    errors: Counter[str] = Counter()
    for name, score in (entry for rollout in rollouts for entry in rollout.scores.items()):
        components[name].append(score.value)
        errors[name] += score.error is not None
        for key, value in score.metrics.items():
            logged[key].append(value)
    reasons = Counter(rollout.stop_reason for rollout in rollouts)
    return {
        "rollouts": len(rollouts),
        "unscored": sum(rollout.reward is None for rollout in rollouts),
        "retries": sum(rollout.retries for rollout in rollouts),
        "components": {name: mean(values) for name, values in components.items()},
        "component_errors": dict(errors),
        "crashes": dict(crash_counts(rollouts).most_common(MAX_CAUSES)),
        "logged": {name: mean(values) for name, values in logged.items()},
        "length_mean": mean(rollout.output_tokens for rollout in rollouts),
        "length_max": max(rollout.output_tokens for rollout in rollouts),
        "traces_mean": mean(len(traces(rollout.calls)) for rollout in rollouts),
        "stop_reasons": {reason: count / len(rollouts) for reason, count in reasons.items()},
    }


def group_metrics(groups: list[Group], replaced: list[Group], batch: Batch, version: int) -> dict[str, Any]:
    # Leaving replaced groups out would hide the tasks that are always solved or always failed.
    rewards = [[rollout.reward for rollout in group.rollouts] for group in groups + replaced]
    ages = [version - oldest for group in groups if (oldest := group.oldest_version) is not None]
    return {
        **rollout_metrics([rollout for group in groups + replaced for rollout in group.rollouts]),
        "reward_mean": mean(reward for values in rewards for reward in values),
        "reward_std": mean(
            spread(values) for values in rewards if any(value is not None for value in values)
        ),
        "flat_share": (len(batch.flat) + len(replaced)) / len(rewards),
        "groups_replaced": len(replaced),
        "partnered_share": batch.partnered_share,
        "traces_dropped": batch.traces_dropped,
        "staleness_mean": mean(ages),
        "staleness_max": max(ages, default=0),
    }


def by_environment(groups: Sequence[Group], names: Sequence[str]) -> dict[str, list[Group]]:
    """Empty unless the run mixes environments."""
    if len(names) < 2:
        return {}
    return {
        name: own
        for at, name in enumerate(names)
        if (own := [each for each in groups if each.environment == at])
    }


def environment_metrics(groups: Sequence[Group], names: Sequence[str]) -> dict[str, Any]:
    metrics: dict[str, dict[str, float | None]] = defaultdict(dict)
    for name, own in by_environment(groups, names).items():
        rollouts = [rollout for group in own for rollout in group.rollouts]
        flat = (not any(map(_has_advantage, group.rollouts)) for group in own)
        metrics["environment_reward"][name] = mean(rollout.reward for rollout in rollouts)
        metrics["environment_groups"][name] = len(own)
        metrics["environment_flat_share"][name] = mean(flat)
        metrics["environment_unscored"][name] = sum(rollout.reward is None for rollout in rollouts)
        metrics["environment_length"][name] = mean(rollout.output_tokens for rollout in rollouts)
    return dict(metrics)


def _has_advantage(rollout: Rollout) -> bool:
    return bool(rollout.advantage or any(call.advantage for call in rollout.calls))


class StepClock:
    """Splits each step's wall time by what the device was doing. The rest, `waiting`, is tools, rewards and storage."""

    def __init__(self, busy_seconds: Callable[[], dict[str, float]], train_seconds: float) -> None:
        self._busy_seconds = busy_seconds
        self._mark, self._busy = time.monotonic(), busy_seconds()
        self.train_seconds = train_seconds

    def lap(self, sampled_tokens: int) -> dict[str, Any]:
        now, busy = time.monotonic(), self._busy_seconds()
        seconds, phases = now - self._mark, {name: busy[name] - self._busy[name] for name in busy}
        self._mark, self._busy = now, busy
        self.train_seconds += seconds
        return {
            "step_seconds": seconds,
            "train_seconds": self.train_seconds,
            "phase_seconds": {**phases, "waiting": max(0.0, seconds - sum(phases.values()))},
            "tokens_per_second": sampled_tokens / seconds,
        }


def peak_memory_mb(device: torch.device) -> float:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated(device) / 2**20
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
