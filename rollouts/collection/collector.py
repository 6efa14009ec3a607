"""Keeps groups in flight, as far ahead of the learner as staleness allows.

The loop blocks until a version is published or a slot is given back. It holds staleness by what it admits,
never by throwing finished work away, which would favour short rollouts.
"""

import asyncio
from dataclasses import dataclass

from rollouts.collection.deterministic_batching import DeterministicBatcher
from rollouts.collection.group_runner import Round
from rollouts.collection.mixture import Mixture
from rollouts.collection.queue import GroupQueue, Ticket
from rollouts.collection.revisits import Revisits
from rollouts.collection.seeds import derive_seed
from rollouts.policy import Sampler
from rollouts.runtime.wake_up import WakeUp


@dataclass(frozen=True)
class Plan:
    groups_per_step: int
    group_size: int
    max_staleness: int
    total_steps: int | None
    seed: int
    shuffle: bool
    revisit_flat_every: int = 1

    def limit(self, version: int) -> int:
        """How many groups may have been admitted in all, once `version` is published."""
        steps = version + self.max_staleness + 1
        return min(steps, self.total_steps or steps) * self.groups_per_step


class Collector:
    def __init__(
        self,
        plan: Plan,
        mixture: Mixture,
        sampler: Sampler,
        queue: GroupQueue,
        batcher: DeterministicBatcher | None = None,
    ) -> None:
        self._plan, self._mixture, self._sampler, self._queue = plan, mixture, sampler, queue
        self._batcher = batcher
        revisits = Revisits(plan.revisit_flat_every, mixture, seed=plan.seed, shuffle=plan.shuffle)
        self._revisits = revisits if plan.revisit_flat_every > 1 else None
        self._version: int | None = None
        self._may_admit = asyncio.Event()
        self.delivered = WakeUp()
        """Notified whenever a group has been stored."""

    def admit_for(self, version: int) -> None:
        """Says that the engine holds `version`."""
        self._version = version
        self._may_admit.set()

    def admit_more(self) -> None:
        """Says that slots were given back."""
        self._may_admit.set()

    async def run(self) -> None:
        """Runs until it is cancelled, or raises what a provider or the engine raised."""
        async with asyncio.TaskGroup() as in_flight:
            while await self._may_admit.wait():
                self._may_admit.clear()
                if (version := self._version) is None:
                    continue
                for ticket in await self._queue.admit(self._plan.limit(version), version, self._revisits):
                    in_flight.create_task(self._collect(ticket, version))

    async def _collect(self, ticket: Ticket, version: int) -> None:
        plan = self._plan
        position, draw = self._mixture.pick(ticket.draw)
        member = self._mixture.members[position]
        index = member.tasks.index_of(draw, seed=plan.seed, shuffle=plan.shuffle)
        round_ = Round(self._sampler, plan.group_size, version, plan.total_steps, self._batcher)
        group = await (member.player or member.runner).play(
            member.tasks, index, round_, derive_seed(plan.seed, ticket.draw)
        )
        group.id, group.environment = ticket.group, position
        await self._queue.finish(group)
        self.delivered.notify()
