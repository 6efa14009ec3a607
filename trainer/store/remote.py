"""What a learner and its collectors need from storage when they run apart."""

from typing import Protocol

from rollouts.collection.queue import GroupQueue
from rollouts.engines.weights import Weights
from rollouts.runtime.wake_up import WakeUp
from trainer.store.base import EvalRecord, Reporter


class CollectorLink(Protocol):
    """The learner's end."""

    changed: WakeUp
    """Notified when a group or an evaluation is stored, or a collector ends."""

    async def record_revision(self, revision: str | None) -> None:
        """The hub commit of the learner's model, which collectors that join later must load too."""

    async def publish(self, weights: Weights) -> None: ...

    async def request_evaluation(self) -> None:
        """Of the published weights."""

    async def awaits_evaluation(self) -> bool: ...

    async def census(self) -> dict[str, int]:
        """`collectors` at work, and `groups_lost` since this was last asked."""


class Subscription(GroupQueue, Reporter, Protocol):
    """A collector's end. Its `admit` gives it no more than its share."""

    changed: WakeUp
    """Notified when weights are published, an evaluation is requested, or there may be room for more groups."""

    async def published(self) -> Weights | None:
        """None until the learner is ready."""

    async def record_version(self, version: int) -> None:
        """Says that this collector's engine holds `version`."""

    async def claim_evaluation(self, version: int) -> bool:
        """True for the one collector that is to evaluate. If it dies, another gets to."""

    async def record_evaluation(self, record: EvalRecord) -> None: ...
