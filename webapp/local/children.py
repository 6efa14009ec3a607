"""The processes that `coppice up` keeps running: the web server and the worker."""

import math
import os
import socket
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from rollouts.errors import CoppiceError
from rollouts.runtime.processes import ManagedProcess
from webapp.local.guard import Guard
from webapp.local.orphans import end_orphans, mark_of
from webapp.local.server import Log, Restartable
from webapp.local.terminal import complain, say

UP_LOCK = "up.lock"
WEB_GRACE_SECONDS = 10
WORKER_GRACE_SECONDS = 330
"""A little more than it gives its jobs."""
FIRST_DELAY_SECONDS, LONGEST_DELAY_SECONDS = 0.5, 30
STEADY_SECONDS = 10
"""A process that has lived for this long is restarted at once."""


class Child:
    def __init__(
        self,
        name: str,
        arguments: Sequence[str],
        log_file: Path,
        grace_seconds: float,
        guard: Guard,
        pass_fds: Sequence[int] = (),
    ) -> None:
        self.name = name
        self._command = [sys.executable, "-P", "-u", "-m", *arguments]
        self._log_file, self._grace_seconds, self._guard = log_file, grace_seconds, guard
        self._pass_fds, self._variables = pass_fds, os.environ | mark_of(guard.home / UP_LOCK)
        self.restart()

    def restart(self) -> None:
        self.log = Log(self._log_file)
        # In a session of its own, so that Ctrl-C reaches `coppice up` alone, which stops things in order.
        self._process = ManagedProcess(
            self._command, self.log, env=self._variables, pass_fds=self._pass_fds, start_new_session=True
        )
        self._guard.watch(self._process.pid, self._grace_seconds)

    def death(self) -> CoppiceError | None:
        return self.log.death(self.name, self._process.status)

    def stop(self, hurried: Callable[[], bool]) -> None:
        self._process.stop(self._grace_seconds, hurried=hurried)


class ChildSupervisor:
    """Restarts what has died. It never gives up, since a full disk may be cleared, but it slows down."""

    def __init__(self, kept: Restartable) -> None:
        self._kept, self._delay, self._started_at = kept, 0.0, -math.inf
        self._due: float | None = None

    def tick(self) -> None:
        if self._due is None and (death := self._kept.death()):
            complain(str(death))
            is_steady = time.monotonic() - self._started_at > STEADY_SECONDS
            self._wait(0 if is_steady else self._longer())
        if self._due is None or time.monotonic() < self._due:
            return
        try:
            self._kept.restart()
        except (CoppiceError, OSError) as error:
            complain(f"{self._kept.name} could not be started again: {error}")
            self._wait(self._longer())
        else:
            self._due, self._started_at = None, time.monotonic()
            say(f"{self._kept.name} was started again.")

    def _longer(self) -> float:
        return min(LONGEST_DELAY_SECONDS, max(FIRST_DELAY_SECONDS, 2 * self._delay))

    def _wait(self, seconds: float) -> None:
        self._delay, self._due = seconds, time.monotonic() + seconds


def start_web_server(home: Path, listener: socket.socket, guard: Guard) -> Child:
    arguments = ["webapp.local.web", str(listener.fileno())]
    log_file = home / "logs" / "web.log"
    return Child("The web server", arguments, log_file, WEB_GRACE_SECONDS, guard, [listener.fileno()])


def start_worker(home: Path, guard: Guard) -> Child:
    log_file = home / "logs" / "worker.log"
    return Child("The worker", ["webapp.cli", "worker"], log_file, WORKER_GRACE_SECONDS, guard)


def end_orphaned_children(home: Path) -> None:
    """Those of a `coppice up` that was killed with its guard. They hold the port and the worker's name."""
    end_orphans(home / UP_LOCK, WORKER_GRACE_SECONDS)
