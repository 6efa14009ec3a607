"""`Client` and `Run` for asyncio: the same methods with the same arguments, to be awaited."""

import functools
from collections.abc import Callable, Coroutine
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from coppice import playing
from coppice.client import BaseClient, Client
from coppice.connection import Connection
from coppice.records import Json, Record
from coppice.run import Run, RunRecord
from coppice.sweep import Sweep, SweepRecord
from coppice.threads import in_thread

P = ParamSpec("P")
T = TypeVar("T")


def _awaitable(
    method: Callable[Concatenate[Any, P], T],
) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]:
    @functools.wraps(method)
    async def call(self: Any, /, *arguments: P.args, **options: P.kwargs) -> T:
        return await in_thread(method, self, *arguments, **options)

    return call


class AsyncRun(RunRecord):
    refresh = _awaitable(Run.refresh)
    wait = _awaitable(Run.wait)
    metrics = _awaitable(Run.metrics)
    evals = _awaitable(Run.evals)
    checkpoints = _awaitable(Run.checkpoints)
    rollouts = _awaitable(Run.rollouts)
    pause = _awaitable(Run.pause)
    stop = _awaitable(Run.stop)
    resume = _awaitable(Run.resume)
    export = _awaitable(Run.export)
    edit = _awaitable(Run.edit)
    delete = _awaitable(Run.delete)

    async def play(
        self, agent: playing.Agent, *, concurrency: int = 8, renew: bool = True, progress: bool = True
    ) -> None:
        """As `Run.play`. An async agent runs on this event loop."""
        playing.check_concurrency(concurrency)
        with self._progress_beside(progress) as last_line:
            await playing.play_async(self._claims(renew), agent, concurrency)
            await in_thread(last_line)


def _giving(
    kind: Callable[[Connection, Json], T], method: Callable[Concatenate[Any, P], Record]
) -> Callable[Concatenate[Any, P], Coroutine[Any, Any, T]]:
    @functools.wraps(method)
    def call(self: Any, /, *arguments: P.args, **options: P.kwargs) -> T:
        return kind(self._connection, method(self, *arguments, **options).record)

    return _awaitable(call)


class AsyncSweep(SweepRecord):
    refresh = _awaitable(Sweep.refresh)
    wait = _awaitable(Sweep.wait)
    results = _awaitable(Sweep.results)
    curves = _awaitable(Sweep.curves)
    edit = _awaitable(Sweep.edit)
    stop = _awaitable(Sweep.stop)

    async def runs(self) -> list[AsyncRun]:
        found = await in_thread(Sweep(self._connection, self.record).runs)
        return [AsyncRun(self._connection, run.record) for run in found]


class AsyncClient(BaseClient):
    """As `Client`. Only making one blocks, while it looks for this machine's instance."""

    upload = _awaitable(Client.upload)
    create_environment = _awaitable(Client.create_environment)
    launch = _giving(AsyncRun, Client.launch)
    run = _giving(AsyncRun, Client.run)
    launch_sweep = _giving(AsyncSweep, Client.launch_sweep)
    sweep = _giving(AsyncSweep, Client.sweep)
    edit = _awaitable(Client.edit)
    delete = _awaitable(Client.delete)
    storage = _awaitable(Client.storage)
    free_space = _awaitable(Client.free_space)
    deactivate_user = _awaitable(Client.deactivate_user)
    reactivate_user = _awaitable(Client.reactivate_user)
    request = _awaitable(Client.request)
    results = _awaitable(Client.results)

    async def runs(self, *, limit: int | None = None, **filters: Any) -> list[AsyncRun]:
        found = await in_thread(Client.runs, self, limit=limit, **filters)
        return [AsyncRun(self._connection, run.record) for run in found]

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        self.close()
