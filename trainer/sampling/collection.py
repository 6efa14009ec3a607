"""The sampling half of a run, as the training loop sees it."""

from dataclasses import dataclass
from typing import Protocol

from rollouts.collection.collector import Collector
from rollouts.engines.weights import Replica
from rollouts.runtime.wake_up import WakeUp
from trainer.sampling.evaluation import Evaluator
from trainer.sampling.weight_sync import WeightSync
from trainer.store.base import Store
from trainer.store.remote import CollectorLink


class Collection(Protocol):
    @property
    def delivered(self) -> WakeUp:
        """Notified when a group may have been stored."""

    async def run(self) -> None:
        """Runs beside the loop until it is cancelled, or raises why no more groups will come."""

    async def adopt(self, version: int, *, changed: bool) -> None:
        """Has later calls sampled by the learner's weights as they are now, and admits groups for them."""

    def refill(self) -> None:
        """Says that slots were given back."""

    async def evaluate(self, version: int) -> None:
        """Evaluates the adopted weights, and records the result."""

    async def metrics(self) -> dict[str, int]: ...


@dataclass
class Colocated:
    """A collector in the learner's process."""

    collector: Collector
    evaluator: Evaluator
    store: Store
    copy: tuple[WeightSync, Replica] | None = None
    """None where the engine samples from the learner's own weights."""

    @property
    def delivered(self) -> WakeUp:
        return self.collector.delivered

    async def run(self) -> None:
        await self.collector.run()

    async def adopt(self, version: int, *, changed: bool) -> None:
        if self.copy:
            weight_sync, engine = self.copy
            await engine.load(await weight_sync.publish(changed=changed))
        self.collector.admit_for(version)

    def refill(self) -> None:
        self.collector.admit_more()

    async def evaluate(self, version: int) -> None:
        await self.store.record_evaluation(await self.evaluator.evaluate(version, self.store.set_phase))

    async def metrics(self) -> dict[str, int]:
        return {}


@dataclass
class Separate:
    """Collectors elsewhere, each of which runs `trainer.sampling.remote_collector`."""

    link: CollectorLink
    weight_sync: WeightSync

    @property
    def delivered(self) -> WakeUp:
        return self.link.changed

    async def run(self) -> None:
        """Whoever starts the collectors watches them."""

    async def adopt(self, version: int, *, changed: bool) -> None:
        await self.link.publish(await self.weight_sync.publish(changed=changed))

    def refill(self) -> None:
        """The store has told the collectors."""

    async def evaluate(self, version: int) -> None:
        await self.link.request_evaluation()
        async for _ in self.link.changed:
            if not await self.link.awaits_evaluation():
                return

    async def metrics(self) -> dict[str, int]:
        return await self.link.census()
