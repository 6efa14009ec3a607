"""The environments of a run, opened, and the order in which their tasks are drawn."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field

from rollouts.chat.format import ChatFormat
from rollouts.collection.demonstrator import Demonstrator
from rollouts.collection.group_runner import GroupRunner
from rollouts.collection.leaks import leak_warnings
from rollouts.environment import EnvironmentSpec
from rollouts.environment_files import check_fetched
from rollouts.errors import CoppiceError
from rollouts.gateway.server import Gateway
from rollouts.prompts.tasks import Tasks
from rollouts.providers.base import Resources
from rollouts.providers.external.desk import OpenDesk
from rollouts.redaction import Redactor
from rollouts.rewards.scorer import open_scorer
from rollouts.runtime.descriptors import spare_descriptors


@dataclass(frozen=True)
class Source:
    """One environment as a run is given it. Without `tasks`, its provider is asked for them."""

    name: str
    spec: EnvironmentSpec
    tasks: Tasks | None = None
    held_out: Tasks | None = None
    weight: float = 1.0
    secrets: Mapping[str, str] = field(default_factory=dict, repr=False)
    open_desk: OpenDesk | None = None
    asks_for_held_out: bool = False
    """Even with `tasks`, since those are demonstrations that stand in for the provider's own."""


@dataclass(frozen=True)
class Member:
    name: str
    weight: float
    runner: GroupRunner
    tasks: Tasks
    held_out: Tasks | None
    player: Demonstrator | None = None
    """Gives the training groups in the runner's place."""


class Mixture:
    def __init__(self, members: Sequence[Member]) -> None:
        self.members = members
        self._order: list[tuple[int, int]] = []
        self._drawn = [0] * len(members)

    @property
    def task_count(self) -> int:
        return sum(len(member.tasks) for member in self.members)

    @property
    def has_images(self) -> bool:
        """In its prompts. Tools and agents may bring more."""
        return any(
            each and each.with_images for member in self.members for each in (member.tasks, member.held_out)
        )

    def check_against(self, chat: ChatFormat) -> None:
        for member in self.members:
            for tasks in filter(None, (member.tasks, member.held_out)):
                tasks.check_against(chat)

    def pick(self, draw: int) -> tuple[int, int]:
        """Which environment a draw belongs to, and how many draws that environment has had before it.

        Each goes to whichever is furthest behind its share, so any stretch of draws holds the weights closely.
        """
        while len(self._order) <= draw:
            position = min(
                range(len(self.members)), key=lambda at: (self._drawn[at] + 0.5) / self.members[at].weight
            )
            self._order.append((position, self._drawn[position]))
            self._drawn[position] += 1
        return self._order[draw]


@asynccontextmanager
async def open_mixture(
    sources: Sequence[Source], notify: Callable[[str], Awaitable[None]]
) -> AsyncIterator[Mixture]:
    async with AsyncExitStack() as stack:
        gateway = await stack.enter_async_context(Gateway())
        members = []
        for source in sources:
            check_fetched(source.spec)
            resources = Resources(gateway, source.secrets, notify, source.open_desk)
            scorer = await stack.enter_async_context(open_scorer(source.spec.rewards, source.secrets))
            for notice in (*scorer.notices, *source.spec.warnings()):
                await notify(notice)
            provider = await stack.enter_async_context(source.spec.provider.open(resources))
            spec = await _within_descriptors(source, spare_descriptors() // len(sources), notify)
            runner = GroupRunner(source.name, spec, provider, scorer, Redactor(source.secrets), notify)
            tasks, held_out = source.tasks, source.held_out
            if tasks is None:
                tasks = await _discovered(source, runner, held_out=False)
            if source.tasks is None or source.asks_for_held_out:
                held_out = held_out or await _discovered(source, runner, held_out=True)
            if tasks is None:
                raise CoppiceError(
                    f"Environment '{source.name}' has no dataset, and its provider has no tasks."
                )
            for each in filter(None, (tasks, held_out)):
                each.check()
                for warning in each.warnings():
                    await notify(warning)
            datasets = [each for each in (tasks, held_out) if each]
            for warning in await asyncio.to_thread(leak_warnings, source.spec, datasets):
                await notify(warning)
            members.append(Member(source.name, source.weight, runner, tasks, held_out))
        yield Mixture(members)


async def _within_descriptors(
    source: Source, spare: int, notify: Callable[[str], Awaitable[None]]
) -> EnvironmentSpec:
    spec, each = source.spec, source.spec.provider.descriptors_per_rollout
    if spec.max_concurrency * each <= spare:
        return spec
    most = max(1, spare // each)
    await notify(
        f"'{source.name}' plays at most {most} rollouts at once, and not {spec.max_concurrency}, because of the "
        "worker's limit on open files. Raise it with `ulimit -n`, or systemd's LimitNOFILE."
    )
    return spec.model_copy(update={"max_concurrency": most})


async def _discovered(source: Source, runner: GroupRunner, *, held_out: bool) -> Tasks | None:
    rows = await runner.provider.tasks(held_out=held_out)
    if not rows:
        return None
    tasks = Tasks(f"{source.name} ({'held out' if held_out else 'training'})", rows, source.spec)
    source.spec.check_columns(tasks.columns, tasks.name)
    return tasks
