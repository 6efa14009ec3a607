"""Lets a job's event loop use the ORM, on one thread and so with one connection."""

import asyncio
import functools
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ParamSpec, TypeVar

from django.db import connection

from rollouts.runtime.retries import retried
from webapp.jobs.timing import LEASE
from webapp.jobs.transactions import OUTAGES, CommitUnknown

RETRY_SECONDS = 0.25
P = ParamSpec("P")
R = TypeVar("R")
database_thread = ThreadPoolExecutor(1, thread_name_prefix="database")


def in_database_thread(function: Callable[P, R]) -> Callable[P, Coroutine[Any, Any, R]]:
    @functools.wraps(function)
    async def call(*args: P.args, **kwargs: P.kwargs) -> R:
        work = functools.partial(function, *args, **kwargs)
        return await asyncio.get_running_loop().run_in_executor(database_thread, work)

    return call


def patiently(function: Callable[P, R]) -> Callable[P, Coroutine[Any, Any, R]]:
    """Also rides out an outage, for as long as a lease lasts. It may write in one `bounded_transaction` at most."""

    @retried(_may_repeat, pause=RETRY_SECONDS, seconds=LEASE.total_seconds())
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return function(*args, **kwargs)
        except OUTAGES:
            connection.close()
            raise

    return in_database_thread(call)


def _may_repeat(outcome: object) -> bool:
    return isinstance(outcome, OUTAGES) and not isinstance(outcome, CommitUnknown)
