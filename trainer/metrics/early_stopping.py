"""Notices when a run has stopped learning anything, and says why."""

import math
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from rollouts.crashes import COMMON_SHARE, crash_counts
from rollouts.types import Rollout
from trainer.config import RunConfig
from trainer.store.base import StepRecord
from trainer.store.manifest import Manifest, Streak

MAX_UNSCORED_STEPS = 3


@dataclass(frozen=True)
class EarlyStop:
    reason: str
    solved: bool = False
    """Whether the run has ended by learning all that there was to learn."""


def causes(rollouts: Iterable[Rollout]) -> Counter[str]:
    return Counter(
        each.error or "Every reward component returned None." for each in rollouts if each.reward is None
    )


def unscored_reason(counted: Counter[str]) -> str:
    return f"No rollout could be scored. The commonest cause: {counted.most_common(1)[0][0]}"


class EarlyStopping:
    def __init__(self, config: RunConfig, resumed: Manifest | None = None) -> None:
        self._config = config
        self._lowest, self._highest = (resumed and resumed.reward_range) or (math.inf, -math.inf)
        self._steps, self.streak = (resumed.step, resumed.streak) if resumed else (0, Streak())
        if resumed and resumed.step != resumed.total_steps and (stop := self.verdict()) and not stop.solved:
            self.streak = Streak()  # Whoever resumes a run that failed so may have mended the cause.

    @property
    def reward_range(self) -> list[float] | None:
        return [self._lowest, self._highest] if self._lowest <= self._highest else None

    def observe(self, record: StepRecord, *, learned: bool) -> None:
        rollouts = [rollout for group in record.groups + record.replaced for rollout in group.rollouts]
        rewards = {rollout.reward for rollout in rollouts if rollout.reward is not None}
        self._lowest, self._highest = min([self._lowest, *rewards]), max([self._highest, *rewards])
        self._steps = record.step
        if learned:
            self.streak = Streak()
            return
        streak = self.streak
        streak.steps += 1
        streak.groups += len(record.groups) + len(record.replaced)
        streak.rewards |= rewards
        streak.causes = dict(Counter(streak.causes) + causes(rollouts))
        streak.crashes = dict(Counter(streak.crashes) + crash_counts(rollouts))
        streak.only_flat &= len(record.flat) == len(record.groups)

    def verdict(self, *, at_end: bool = False) -> EarlyStop | None:
        """Why the run should end now. `at_end`, a run in which nothing was ever scored counts however short."""
        streak = self.streak
        never_learned = at_end and streak.steps == self._steps
        if not streak.rewards and streak.causes and (streak.steps >= MAX_UNSCORED_STEPS or never_learned):
            return self._explain()
        if streak.groups >= self._config.max_flat_steps * self._config.groups_per_step:
            return self._explain()
        return None

    def idle_throughout(self) -> str | None:
        """Why no step changed the weights, if none did."""
        return self._explain().reason if self._steps and self.streak.steps == self._steps else None

    def _explain(self) -> EarlyStop:
        if not self.streak.rewards and self.streak.causes:
            return EarlyStop(unscored_reason(Counter(self.streak.causes)))
        if not self.streak.only_flat or not self.streak.rewards:
            return EarlyStop(
                "No token was left to train: see drop_truncated, max_trace_tokens and the rollouts' errors."
            )
        flat = f"The last {self.streak.groups} groups were all flat"
        for cause, count in Counter(self.streak.crashes).most_common(1):
            share = count / (self.streak.groups * self._config.group_size)
            if share >= COMMON_SHARE and min(self.streak.rewards) == self._lowest:
                return EarlyStop(f"{flat}, and {share:.0%} of their rollouts had this crash: {cause}.")
        if len(self.streak.rewards) > 1:
            return EarlyStop(
                f"{flat}: the reward differs between tasks, but never between the rollouts of one. Each task is "
                "always solved or always failed, or the reward ignores the reply. Try a higher temperature."
            )
        (reward,) = self.streak.rewards
        if self._lowest < reward == self._highest:
            return EarlyStop(
                f"{flat}: the tasks are all solved, at the best reward seen ({reward:g}).", solved=True
            )
        if reward < self._highest:
            return EarlyStop(
                f"{flat}: the tasks are all failed, at reward {reward:g}. Try a lower learning rate."
            )
        return EarlyStop(
            f"{flat}: the reward is constant, {reward:g} for every rollout so far. Either it ignores the reply, or "
            f"the tasks are all {'solved' if reward > 0 else 'failed'} from the start."
        )
