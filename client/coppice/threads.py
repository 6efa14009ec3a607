"""Everything is written once, as blocking code. The async forms run it on a thread, which they can cancel."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")
_this_thread = threading.local()


class Cancelled(BaseException):
    """Nobody waits for this thread's result any longer."""


def pause(seconds: float) -> None:
    """Every wait goes through here, so that a thread that was cancelled ends at its next one."""
    if (getattr(_this_thread, "cancelled", None) or threading.Event()).wait(seconds):
        raise Cancelled


def start(work: Callable[[], T], cancelled: threading.Event | None = None) -> Future[T]:
    """A thread of its own, since a pool would make work queue. A daemon, so that Ctrl-C ends the program."""
    future: Future[T] = Future()
    future.set_running_or_notify_cancel()

    def perform() -> None:
        _this_thread.cancelled = cancelled
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=perform, name="coppice", daemon=True).start()
    return future


async def in_thread(work: Callable[..., T], /, *arguments: Any, **options: Any) -> T:
    cancelled = threading.Event()
    try:
        return await asyncio.wrap_future(start(lambda: work(*arguments, **options), cancelled))
    finally:
        cancelled.set()
