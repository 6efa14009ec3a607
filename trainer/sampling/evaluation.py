"""Plays held-out tasks with one version. It is a collector without a learner, and bypasses admission."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from rollouts.collection.group_runner import Round
from rollouts.collection.mixture import Member
from rollouts.collection.seeds import derive_seed
from rollouts.policy import Sampler
from rollouts.types import Group
from trainer.config.sections import EvalSettings
from trainer.metrics.intervals import interval, pass_at
from trainer.metrics.summaries import by_environment, mean, rollout_metrics
from trainer.store.base import EvalRecord

REPORT_SECONDS = 2


@dataclass(frozen=True)
class Evaluator:
    settings: EvalSettings
    members: Sequence[Member]
    """Those without held-out tasks are passed over."""
    sampler: Sampler
    seed: int
    total_steps: int | None = None

    async def evaluate(self, step: int, report: Callable[[str], Awaitable[None]]) -> EvalRecord:
        """The caller keeps the weights as they are until this returns."""
        settings = self.settings
        sampling = settings.sampling(self.sampler.sampling.max_tokens)
        round_ = Round(
            replace(self.sampler, sampling=sampling, top_logprobs=0),
            settings.samples,
            step,
            self.total_steps,
            held_out=True,
        )
        chosen = {at: each.held_out for at, each in enumerate(self.members) if each.held_out}
        indices = {position: tasks.subset(settings.tasks) for position, tasks in chosen.items()}
        groups: list[Group] = []
        began = reported = time.monotonic()

        async def play(position: int, waiting: Iterator[int]) -> None:
            nonlocal reported
            for index in waiting:
                # The same seed at every step, which pairs the results.
                seed = derive_seed(self.seed, "eval", index)
                group = await self.members[position].runner.play(chosen[position], index, round_, seed)
                groups.append(replace(group, environment=position))
                if time.monotonic() > reported + REPORT_SECONDS:
                    reported = time.monotonic()
                    await report(f"Evaluating: {len(groups)} of {sum(map(len, indices.values()))} tasks")

        async with asyncio.TaskGroup() as players:
            for position in chosen:
                waiting = iter(indices[position])
                for _ in range(
                    max(1, self.members[position].runner.spec.max_concurrency // settings.samples)
                ):
                    players.create_task(play(position, waiting))
        groups.sort(key=lambda group: (group.environment, group.task))
        return summarise(
            step, groups, settings, time.monotonic() - began, [each.name for each in self.members]
        )


def summarise(
    step: int, groups: list[Group], settings: EvalSettings, seconds: float, environments: Sequence[str] = ()
) -> EvalRecord:
    rollouts = [rollout for group in groups for rollout in group.rollouts]
    for call in (call for rollout in rollouts for call in rollout.calls):
        call.trained = False
    by_task = [[each.reward for each in group.rollouts if each.reward is not None] for group in groups]
    means = _task_means(groups)
    sizes = sorted({settings.samples, *(2**power for power in range(settings.samples.bit_length()))})
    passes = {str(k): _pass_rate(k, by_task, settings.pass_threshold) for k in sizes}
    metrics = {
        **rollout_metrics(rollouts),
        "samples": settings.samples,
        "pass_at": passes,
        "seconds": seconds,
        "environments": {name: _result(own) for name, own in by_environment(groups, environments).items()},
    }
    return EvalRecord(step, groups, len(means), mean(means), interval(means), metrics)


def _task_means(groups: list[Group]) -> list[float]:
    means = (mean(rollout.reward for rollout in group.rollouts) for group in groups)
    return [value for value in means if value is not None]


def _result(groups: list[Group]) -> dict[str, Any]:
    means = _task_means(groups)
    low, high = interval(means) or (None, None)
    return {"tasks": len(means), "reward_mean": mean(means), "reward_low": low, "reward_high": high}


def _pass_rate(k: int, by_task: list[list[float]], threshold: float) -> dict[str, Any]:
    """Over the tasks that have at least k scored rollouts."""
    enough = (rewards for rewards in by_task if len(rewards) >= k)
    rates = [pass_at(k, len(rewards), sum(reward >= threshold for reward in rewards)) for rewards in enough]
    low, high = interval(rates) or (None, None)
    return {"mean": mean(rates), "low": low, "high": high}
