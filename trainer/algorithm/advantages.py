"""Advantages: once for each rollout, over its group's scored rollouts."""

from collections.abc import Sequence
from statistics import fmean, stdev

from trainer.config.sections import AdvantageConfig

EPSILON = 1e-4
Rewards = Sequence[float | None]


def is_flat(rewards: Rewards) -> bool:
    return len({reward for reward in rewards if reward is not None}) < 2


def spread(rewards: Rewards) -> float:
    scored = [reward for reward in rewards if reward is not None]
    return stdev(scored) if len(scored) > 1 else 0.0


def advantages(groups: Sequence[Rewards], config: AdvantageConfig) -> list[list[float | None]]:
    """For each group of a step, each rollout's advantage: None if it is unscored, exactly 0 in a flat group."""
    of_step = spread([reward for rewards in groups for reward in rewards])
    return [_of_group(rewards, config, of_step) for rewards in groups]


def _of_group(rewards: Rewards, config: AdvantageConfig, step_spread: float) -> list[float | None]:
    if is_flat(rewards):
        return [None if reward is None else 0.0 for reward in rewards]
    scored = [reward for reward in rewards if reward is not None]
    baseline = fmean(scored)
    factor = len(scored) / (len(scored) - 1) if config.baseline == "leave_one_out" else 1.0
    divisor = {"group": spread(scored) + EPSILON, "batch": step_spread + EPSILON, "none": 1.0}[config.scale]
    return [None if reward is None else (reward - baseline) * factor / divisor for reward in rewards]
