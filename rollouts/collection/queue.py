"""The collector's side of storage: where it gets work and leaves finished groups."""

from dataclasses import dataclass
from typing import Protocol

from rollouts.collection.revisits import Revisits
from rollouts.types import Group


@dataclass(frozen=True)
class Ticket:
    """Leave to play one group."""

    group: int
    draw: int
    """The group's place in the run's endless, seeded order of tasks."""


class GroupQueue(Protocol):
    async def admit(self, limit: int, version: int, revisits: Revisits | None = None) -> list[Ticket]:
        """Opens groups until the run has `limit` that are open, finished or consumed.

        Replaced and dropped groups have given their slots back. Draws of dropped groups are reissued first.
        `revisits` chooses among new draws, by what the steps up to `version` consumed.
        """

    async def finish(self, group: Group) -> None:
        """Stores a played and scored group for the learner to claim."""
