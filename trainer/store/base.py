"""What a run needs from storage. The service keeps it in Postgres; `MemoryStore` needs nothing."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

from rollouts.collection.queue import GroupQueue
from rollouts.prompts.tasks import Tasks
from rollouts.types import Group
from trainer.store.manifest import Consumed


@dataclass(frozen=True)
class Pending:
    """A group that was admitted and is not yet consumed."""

    id: int
    version: int
    """The version that was published when it was admitted. None of its tokens is older."""
    finished: bool


@dataclass(frozen=True)
class StepRecord:
    step: int
    groups: list[Group]
    """The step's groups, with their advantages and their calls' `trained` marks."""
    flat: set[int]
    """The ids of those that had nothing to teach."""
    replaced: list[Group]
    """Flat groups whose places were refilled."""
    metrics: dict[str, Any]


@dataclass(frozen=True)
class EvalRecord:
    step: int
    groups: list[Group]
    tasks: int
    """How many tasks have a scored rollout."""
    reward_mean: float | None
    interval: tuple[float, float] | None
    """The mean's 95% confidence interval, over tasks."""
    metrics: dict[str, Any] = field(default_factory=dict)


class Reporter(Protocol):
    async def set_phase(self, phase: str) -> None:
        """Says in a few words what the job is doing."""

    async def notify(self, notice: str) -> None:
        """Tells the user something that holds for the whole run, such as a fallback."""


class Store(GroupQueue, Reporter, Protocol):
    async def record_tasks(self, environment: int, tasks: Tasks | None, held_out: Tasks | None) -> None:
        """Keeps the tasks that a provider came up with, so that a resumed run and its pages have the same."""

    async def record_total_steps(self, total_steps: int | None) -> None: ...

    async def record_vocabulary(self, pieces: Sequence[bytes]) -> None:
        """Keeps each token's bytes, so that stored ids can be read when the model is gone."""

    async def pending(self) -> list[Pending]:
        """Oldest first."""

    async def load(self, ids: list[int]) -> list[Group]: ...

    async def replace(self, ids: list[int]) -> None:
        """Gives the slots of flat groups back."""

    async def record_step(self, record: StepRecord) -> None:
        """Consumes the step's groups and publishes version `record.step`, at once."""

    async def record_evaluation(self, record: EvalRecord) -> None: ...

    async def consumed(self) -> Consumed:
        """By the steps that are recorded."""

    async def record_checkpoint(self, step: int, folder: Path) -> None:
        """Publishes a folder that is complete and on the disk. It may remove earlier ones."""
