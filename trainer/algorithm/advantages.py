"""Advantages: once for each rollout, over its group's scored rollouts, and under `credit: turn` for each turn."""

from collections.abc import Iterator, Sequence
from math import fsum
from statistics import fmean, stdev

from rollouts.types import Call, Rollout
from trainer.algorithm.returns import returns_by_state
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
    if any(advantages([rollouts], config)[0]):
        return False
    return config.credit == "rollout" or not any(term for _, _, term in turn_terms([rollouts], config))


def turn_terms(
    groups: Sequence[Sequence[Rollout]], config: AdvantageConfig
) -> Iterator[tuple[Rollout, Call, float | None]]:
    """What each turn of a scored rollout adds to that rollout's advantage. None if it has no partner.

    Its partners are the turns of other rollouts that began in the same state. Its own rollout's are left out, since
    a baseline must not depend on what the turn did.
    """
    states = [state for rollouts in groups for state in returns_by_state(rollouts, config.discount)]
    of_step = spread([value for state in states for _, turns in state for _, value in turns])
    for state in states:
        values = [value for _, turns in state for _, value in turns]
        total, divisor = fsum(values), _divisor(values, config, of_step)
        # As for rollouts: a mean that included its own would leave this much of the difference.
        factor = (len(state) - 1) / len(state) if config.baseline == "mean" else 1.0
        for rollout, turns in state:
            partners, of_partners = len(values) - len(turns), total - fsum(value for _, value in turns)
            for call, value in turns:
                lead = _total([value, -of_partners / partners]) if partners else None
                yield rollout, call, lead and config.turn_weight * factor * lead / divisor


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
    divisor = _divisor(scored, config, step_spread)
    return [None if reward is None else (reward - baseline) * factor / divisor for reward in rewards]


def _divisor(values: Rewards, config: AdvantageConfig, step_spread: float) -> float:
    return {"group": spread(values) + EPSILON, "batch": step_spread + EPSILON, "none": 1.0}[config.scale]
