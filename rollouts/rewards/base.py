"""What every reward component offers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from rollouts.images.references import ImageSource
from rollouts.types import Message, Rollout, Row, Score


@dataclass(frozen=True)
class Assignment:
    """What a group's rollouts were asked to do."""

    row: Row
    """The whole row, hidden columns included."""
    opening: list[Message]
    plain_text: bool = False
    """Whether the prompt was a bare string."""
    step: int = 0
    total_steps: int | None = None
    is_single_turn: bool = False
    images: ImageSource | None = None
    """Where the row, the opening or the rollouts only name theirs."""


class Reward(Protocol):
    async def score(self, assignment: Assignment, rollouts: Sequence[Rollout]) -> list[Score]:
        """One score for each rollout of a group. A failure is a score with an error, not an exception."""
