"""The sampling half of a run, as the training loop sees it."""

from dataclasses import dataclass
from typing import Protocol

from rollouts.collection.collector import Collector
from rollouts.engines.weights import Replica
from rollouts.runtime.wake_up import Bell
from trainer.sampling.evaluation import Evaluator
from trainer.sampling.weight_sync import Publisher
from trainer.store.base import Store
from trainer.store.exchange import Exchange


class Collection(Protocol):
    @property
    def delivered(self) -> Bell:
        """Rung when a group may have been stored."""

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
    copy: tuple[Publisher, Replica] | None = None
    """None where the engine samples from the learner's own weights."""

    @property
    def delivered(self) -> Bell:
        return self.collector.delivered

    async def run(self) -> None:
        await self.collector.run()

    async def adopt(self, version: int, *, changed: bool) -> None:
        if self.copy:
            publisher, engine = self.copy
            await engine.load(await publisher.publish(changed=changed))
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

    exchange: Exchange
    publisher: Publisher

    @property
    def delivered(self) -> Bell:
        return self.exchange.changed

    async def run(self) -> None:
        """Whoever starts the collectors watches them."""

    async def adopt(self, version: int, *, changed: bool) -> None:
        await self.exchange.publish(await self.publisher.publish(changed=changed))

    def refill(self) -> None:
        """The store has told the collectors."""

    async def evaluate(self, version: int) -> None:
        await self.exchange.request_evaluation()
        async for _ in self.exchange.changed:
            if not await self.exchange.awaits_evaluation():
                return

    async def metrics(self) -> dict[str, int]:
        return await self.exchange.census()
