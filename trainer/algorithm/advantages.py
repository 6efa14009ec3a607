"""Advantages: once for each rollout, over its group's scored rollouts."""

from collections.abc import Sequence
from math import fsum
from statistics import fmean, stdev

from rollouts.types import Rollout
from trainer.config.sections import AdvantageConfig

EPSILON = 1e-4
ROUNDING = 1e-12
Rewards = Sequence[float | None]


def advantages(groups: Sequence[Sequence[Rollout]], config: AdvantageConfig) -> list[list[float | None]]:
    """For each group of a step, each rollout's advantage: None if it is unscored, exactly 0 in a flat group."""
    by_group = [aggregated(rollouts, config) for rollouts in groups]
    of_step = spread([reward for rewards in by_group for reward in rewards])
    return [_of_group(rewards, config, of_step) for rewards in by_group]


def is_flat(rollouts: Sequence[Rollout], config: AdvantageConfig) -> bool:
    """Whether every advantage is 0. No other group of the step has a say in that."""
    return not any(advantages([rollouts], config)[0])


def aggregated(rollouts: Sequence[Rollout], config: AdvantageConfig) -> list[float | None]:
    """The one number by which each rollout is compared with the others of its group."""
    if config.aggregation == "sum_then_normalize":
        return [rollout.reward for rollout in rollouts]
    scored = [{} if rollout.reward is None else rollout.scores for rollout in rollouts]
    terms: list[list[float]] = [[] for _ in rollouts]
    for name in {name for scores in scored for name in scores}:
        values = [scores[name].value if name in scores else None for scores in scored]
        for own, scores, value in zip(terms, scored, _of_group(values, AdvantageConfig()), strict=True):
            if value is not None:
                own.append(scores[name].weight * value)
    return [None if each.reward is None else _total(own) for each, own in zip(rollouts, terms, strict=True)]


def spread(rewards: Rewards) -> float:
    scored = [reward for reward in rewards if reward is not None]
    return stdev(scored) if len(scored) > 1 else 0.0


def _total(terms: list[float]) -> float:
    """Components that cancel on paper must leave no residue, or their group would not count as flat."""
    total = fsum(terms)
    return total if abs(total) > ROUNDING * fsum(map(abs, terms)) else 0.0


def _of_group(rewards: Rewards, config: AdvantageConfig, step_spread: float = 0.0) -> list[float | None]:
    scored = [reward for reward in rewards if reward is not None]
    if len(set(scored)) < 2:
        return [None if reward is None else 0.0 for reward in rewards]
    baseline = fmean(scored)
    factor = len(scored) / (len(scored) - 1) if config.baseline == "leave_one_out" else 1.0
    divisor = {"group": spread(scored) + EPSILON, "batch": step_spread + EPSILON, "none": 1.0}[config.scale]
    return [None if reward is None else (reward - baseline) * factor / divisor for reward in rewards]
