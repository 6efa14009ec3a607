"""Weighs an environment's components into each rollout's reward."""

import asyncio
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

from rollouts.images.references import resolved
from rollouts.rewards.base import Assignment, Reward
from rollouts.rewards.config import Component, EnvironmentReward, GroupJudge, Judge, RewardModel
from rollouts.rewards.group_judge import open_group_judge
from rollouts.rewards.judge import open_judge
from rollouts.rewards.python import open_function
from rollouts.rewards.reward_model import open_reward_model
from rollouts.rewards.turns import fitted, share_out
from rollouts.runtime.progress import awaiting
from rollouts.types import Rollout, Score


class Scorer:
    def __init__(self, components: Sequence[tuple[Component, Reward]]) -> None:
        self._components = components

    @property
    def notices(self) -> list[str]:
        """What whoever reads a run's curves must know of its rewards."""
        return [notice for _, reward in self._components if (notice := getattr(reward, "notice", None))]

    async def score(self, assignment: Assignment, rollouts: Sequence[Rollout]) -> None:
        """Fills in the scores and reward of each rollout that was played without a fault."""
        rollouts = [rollout for rollout in rollouts if rollout.error is None]
        if source := assignment.images:
            named: list[Any] = [
                assignment.row,
                assignment.opening,
                *([each.messages, each.info] for each in rollouts),
            ]
            row, opening, *played = await resolved(named, source)
            assignment = replace(assignment, row=row, opening=opening)
            for rollout, own in zip(rollouts, played, strict=True):
                rollout.messages, rollout.info = own

        async def verdict(config: Component, reward: Reward) -> tuple[Component, list[Score]]:
            with awaiting(f"the reward '{config.label}'"):
                return config, await reward.score(assignment, rollouts)

        verdicts = await asyncio.gather(*(verdict(*component) for component in self._components))
        for index, rollout in enumerate(rollouts):
            scored = [(config, fitted(scores[index], rollout)) for config, scores in verdicts]
            rollout.scores = {config.label: replace(score, weight=config.weight) for config, score in scored}
            errors = [
                f"Reward '{config.label}' failed. {score.error}" for config, score in scored if score.error
            ]
            terms = [
                config.weight * score.value
                for config, score in scored
                if config.weight and score.value is not None
            ]
            rollout.error = "\n".join(errors) or None
            rollout.reward = sum(terms) if terms and not errors else None
            share_out(rollout)


class OwnReward:
    async def score(self, assignment: Assignment, rollouts: Sequence[Rollout]) -> list[Score]:
        return [rollout.own_score for rollout in rollouts]


@asynccontextmanager
async def open_scorer(components: Sequence[Component], secrets: Mapping[str, str]) -> AsyncIterator[Scorer]:
    async with AsyncExitStack() as stack:
        yield Scorer(
            [(each, await stack.enter_async_context(open_reward(each, secrets))) for each in components]
        )


def open_reward(
    config: Component, secrets: Mapping[str, str], printed_to: Path | None = None
) -> AbstractAsyncContextManager[Reward]:
    if isinstance(config, EnvironmentReward):
        return nullcontext(OwnReward())
    if isinstance(config, RewardModel):
        return open_reward_model(config)
    if isinstance(config, GroupJudge):
        return open_group_judge(config, secrets)
    if isinstance(config, Judge):
        return open_judge(config, secrets)
    return open_function(config, secrets, printed_to)
