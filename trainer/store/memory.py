"""A `Store` that keeps everything in memory, for running the loop on a machine without the service."""

from collections.abc import Sequence
from itertools import chain, count, islice
from pathlib import Path

from rollouts.collection.queue import Ticket
from rollouts.collection.revisits import Play, Revisits
from rollouts.prompts.tasks import Tasks
from rollouts.types import Group
from trainer.store.base import EvalRecord, Pending, StepRecord
from trainer.store.manifest import Consumed, Manifest


class MemoryStore:
    def __init__(self, resumed: Manifest | None = None, groups_per_step: int = 0) -> None:
        """To resume a run, give its checkpoint's manifest and its `groups_per_step`. Resting tasks then wake."""
        self._admitted: dict[int, int] = {}
        self._finished: dict[int, Group] = {}
        used = resumed.consumed if resumed else Consumed()
        self._again, self._first_new = iter(used.except_for), used.below
        self._latest_plays: dict[tuple[int, int], Play] = {}
        self._unconsumed, self._consumed_below = set(used.except_for), used.below
        self._consumed = resumed.step * groups_per_step if resumed else 0
        self.steps: list[StepRecord] = []
        self.evaluations: list[EvalRecord] = []
        self.checkpoints: dict[int, Path] = {}
        self.notices: list[str] = []
        self.phase = ""
        self.tasks: dict[int, tuple[Tasks | None, Tasks | None]] = {}
        self.total_steps: int | None = None
        self.vocabulary: Sequence[bytes] = ()

    async def admit(self, limit: int, version: int, revisits: Revisits | None = None) -> list[Ticket]:
        new = revisits.due(self._first_new, self._plays_of) if revisits else count(self._first_new)
        draws = list(islice(chain(self._again, new), max(0, limit - self._consumed - len(self._admitted))))
        self._first_new = max(self._first_new, max(draws, default=-1) + 1)
        self._unconsumed.update(draws)
        self._admitted |= dict.fromkeys(draws, version)
        return [Ticket(group=draw, draw=draw) for draw in draws]

    def _plays_of(self, tasks: set[int]) -> list[Play]:
        return [play for (_, task), play in self._latest_plays.items() if task in tasks]

    async def finish(self, group: Group) -> None:
        self._finished[group.id] = group

    async def record_tasks(self, environment: int, tasks: Tasks | None, held_out: Tasks | None) -> None:
        self.tasks[environment] = tasks, held_out

    async def record_total_steps(self, total_steps: int | None) -> None:
        self.total_steps = total_steps

    async def record_vocabulary(self, pieces: Sequence[bytes]) -> None:
        self.vocabulary = pieces

    async def pending(self) -> list[Pending]:
        return [Pending(id_, version, id_ in self._finished) for id_, version in self._admitted.items()]

    async def load(self, ids: list[int]) -> list[Group]:
        return [self._finished[id_] for id_ in ids]

    async def replace(self, ids: list[int]) -> None:
        for id_ in ids:
            del self._admitted[id_], self._finished[id_]

    async def record_step(self, record: StepRecord) -> None:
        await self.replace([group.id for group in record.groups])
        self._consumed += len(record.groups)
        draws = {group.id for group in record.groups + record.replaced}
        self._unconsumed -= draws
        self._consumed_below = max(self._consumed_below, max(draws) + 1)
        trained = {group.id for group in record.groups} - record.flat
        for group in record.groups + record.replaced:
            task, play = (group.environment, group.task), Play(group.id, group.id not in trained)
            self._latest_plays[task] = max(play, self._latest_plays.get(task, play))
        self.steps.append(record)

    async def consumed(self) -> Consumed:
        below = self._consumed_below
        return Consumed(below, sorted(draw for draw in self._unconsumed if draw < below))

    async def record_evaluation(self, record: EvalRecord) -> None:
        self.evaluations.append(record)

    async def record_checkpoint(self, step: int, folder: Path) -> None:
        self.checkpoints[step] = folder

    async def set_phase(self, phase: str) -> None:
        self.phase = phase

    async def notify(self, notice: str) -> None:
        if notice not in self.notices:
            self.notices.append(notice)
