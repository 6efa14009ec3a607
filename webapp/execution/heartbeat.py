"""The watchdog's end in a job's subprocess. It reports every second, and gives its stacks when asked.

If native code holds the interpreter's lock, a signal handler written in C dumps the threads. That is the last resort,
since it can crash on the frames of a thread that is running.
"""

import asyncio
import contextlib
import faulthandler
import json
import os
import select
import signal
import socket
import sys
import threading
import traceback
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass, field
from typing import Any

import psutil

from rollouts.runtime.progress import moved, progress

VARIABLE = "COPPICE_WATCHDOG"
"""Holds the descriptors of the watchdog's socket, and of its pipe for threads' stacks."""
DUMP_SIGNAL = signal.SIGUSR1
HEARTBEAT_SECONDS = 1.0
BUSY_BYTES = 2**20
BUSY_SECONDS = 0.02


@dataclass(frozen=True)
class Heartbeat:
    moves: int = 0
    polls: int = 0
    awaited: dict[str, int] = field(default_factory=dict)
    tasks: str | None = None
    """The stacks of its asyncio tasks, if they were asked for."""


def start() -> None:
    heartbeats, dumps = map(int, os.environ.pop(VARIABLE).split())
    for descriptor in (heartbeats, dumps):
        os.set_inheritable(descriptor, False)
    faulthandler.register(DUMP_SIGNAL, dumps, all_threads=True)
    faulthandler.enable()  # A crash in native code then leaves its stacks in the log.
    threading.Thread(
        target=_report, args=[socket.socket(fileno=heartbeats), dumps], name="heartbeat", daemon=True
    ).start()


def _report(watchdog: socket.socket, dumps: int) -> None:
    before = Effort.now()
    with contextlib.suppress(ConnectionError):
        while True:
            is_asked = bool(select.select([watchdog], [], [], HEARTBEAT_SECONDS)[0])
            if is_asked:
                if not watchdog.recv(1):
                    return
                faulthandler.dump_traceback(dumps, all_threads=True)
            if (effort := Effort.now()).exceeds(before):
                moved()
            before, awaited = effort, progress.counts()
            beat = Heartbeat(progress.moves, progress.polls, awaited, _tasks() if is_asked else None)
            watchdog.sendall(json.dumps(asdict(beat)).encode() + b"\n")


@dataclass(frozen=True)
class Effort:
    """Shows long work that says nothing as it goes: imports, reading and writing weights, one huge pass."""

    modules: int
    disk_bytes: int
    device_seconds: float

    @classmethod
    def now(cls) -> "Effort":
        disk_bytes, device_seconds = 0, 0.0
        with contextlib.suppress(
            AttributeError, OSError, ValueError, psutil.Error
        ):  # Not every system tells.
            counters = psutil.Process().io_counters()
            disk_bytes = counters.read_bytes + counters.write_bytes
        if not os.environ.get("CUDA_VISIBLE_DEVICES"):  # Waiting for a GPU that hangs keeps a core busy too.
            device = {each.native_id for each in threading.enumerate() if each.name.startswith("device")}
            with contextlib.suppress(OSError, psutil.Error):
                threads = psutil.Process().threads() if device else []
                device_seconds = sum(each.user_time for each in threads if each.id in device)
        return cls(len(sys.modules), disk_bytes, device_seconds)

    def exceeds(self, before: "Effort") -> bool:
        return (
            self.modules > before.modules
            or self.disk_bytes > before.disk_bytes + BUSY_BYTES
            or self.device_seconds > before.device_seconds + BUSY_SECONDS
        )


def _tasks() -> str:
    """Alike ones are shown once."""
    tasks = (task for loop in _loops() for task in asyncio.all_tasks(loop))
    stacks = Counter("".join(_frames(task.get_coro())) for task in tasks)
    return "\n".join(
        f"{count} task{'s' * (count != 1)} (most recent call last):\n{stack}"
        for stack, count in stacks.items()
    )


def _loops() -> Iterator[asyncio.AbstractEventLoop]:
    """Found on the threads' stacks. They cannot be asked, since they may be what is stuck."""
    for newest in sys._current_frames().values():
        for frame, _ in traceback.walk_stack(newest):
            if frame.f_code is asyncio.BaseEventLoop.run_forever.__code__:
                yield frame.f_locals["self"]


def _frames(awaitable: Any) -> Iterator[str]:
    while frame := getattr(awaitable, "cr_frame", None):
        yield f'  File "{frame.f_code.co_filename}", line {frame.f_lineno} in {frame.f_code.co_name}\n'
        awaitable = awaitable.cr_await
