"""The rewards that an environment server gives for its steps, by the turn that took each step."""

from dataclasses import replace
from itertools import pairwise
from math import fsum
from typing import Literal

from rollouts.policy import Policy, exchanges_of
from rollouts.types import Outcome


class StepRewards:
    def __init__(self, policy: Policy | None = None) -> None:
        self._exchanges = exchanges_of(policy) if policy else []
        self.values: list[float] = []
        self._replies_before: list[int] = []

    def add(self, value: float) -> None:
        self.values.append(value)
        self._replies_before.append(len(self._exchanges))

    def scored(self, outcome: Outcome, counted: Literal["sum", "last"], default: float | None) -> Outcome:
        """Where the last one counts, a turn earns the change that it made, so that the turns add up to it."""
        if not self.values:
            return replace(outcome, reward=default)
        is_sum = counted == "sum"
        gains = self.values if is_sum else [after - before for before, after in pairwise([0.0, *self.values])]
        by_reply: dict[int, list[float]] = {}
        for replies, gain in zip(self._replies_before, gains, strict=True):
            by_reply.setdefault(replies, []).append(gain)
        turns = [
            fsum(by_reply[number]) if number in by_reply else None
            for number, exchange in enumerate(self._exchanges, 1)
            if exchange.call.trained
        ]
        # What rounding has lost, and whatever followed a call that is no turn.
        rest = fsum([*(self.values if is_sum else self.values[-1:]), *(-each for each in turns if each)])
        return replace(outcome, reward=rest, turn_rewards=turns)
