"""Starts a job's process: from the worker's fork server where that can be done, and otherwise afresh."""

import json
import os
import select
import signal
import socket
import subprocess
import sys
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from webapp.execution import heartbeat
from webapp.execution.variables import job_variables
from webapp.jobs.timing import LEASE

PYTHON = [sys.executable, "-P", "-u", "-m"]
PATIENCE_SECONDS = LEASE.total_seconds() / 4
"""For the fork server's imports, and again for a fork. Meanwhile the job's lease is not renewed."""


class ForkedProcess:
    """As much of `Popen` as the supervisor uses."""

    def __init__(self, answers: socket.socket) -> None:
        self._answers = answers
        self.returncode: int | None = None
        self.pid = self._read(PATIENCE_SECONDS)["pid"]

    def poll(self) -> int | None:
        with suppress(subprocess.TimeoutExpired):
            self.wait(0)
        return self.returncode

    def wait(self, timeout: float) -> int:
        if self.returncode is None:
            # If the fork server has died, nobody can tell how the job ends, so it shares that fate.
            self.returncode = self._read(timeout).get("code", -signal.SIGKILL)
            self._answers.close()
        return self.returncode

    def terminate(self) -> None:
        if self.poll() is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGTERM)

    def _read(self, timeout: float) -> dict[str, int]:
        if not select.select([self._answers], [], [], timeout)[0]:
            raise subprocess.TimeoutExpired("a job", timeout)
        return dict(json.loads(self._answers.recv(100) or "{}"))


class ForkServer:
    """The worker's end. Once it is retired, or the worker has died, the server ends with the last of its jobs."""

    def __init__(self) -> None:
        self._packages, self._is_ready = _installed_packages(), False
        self._socket, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            # If an import fails, the job that is started afresh shows why in its own log.
            self._process = subprocess.Popen(
                [*PYTHON, "webapp.execution.fork_server"],
                stdin=theirs.fileno(),
                stdout=subprocess.PIPE,  # As a job's is, or its `sys.stdout` would take itself for seekable.
                stderr=subprocess.STDOUT,
                env=job_variables(),
                start_new_session=True,
            )
        threading.Thread(target=self._process.communicate, daemon=True).start()  # Leaves no zombie.

    @property
    def is_outdated(self) -> bool:
        """One that could not even start is not tried again with the same packages."""
        has_died = self._process.returncode is not None and (self._is_ready or self._process.returncode < 0)
        return has_died or self._packages != _installed_packages()

    def wait_until_ready(self) -> bool:
        if not self._is_ready and select.select([self._socket], [], [], PATIENCE_SECONDS)[0]:
            self._is_ready = bool(self._socket.recv(1, socket.MSG_PEEK))
        return self._is_ready

    def fork(self, arguments: Sequence[str], descriptors: Sequence[int]) -> ForkedProcess | None:
        answers, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        try:
            with theirs:
                request = json.dumps(arguments).encode()
                socket.send_fds(self._socket, [request], [*descriptors, theirs.fileno()], socket.MSG_DONTWAIT)
            return ForkedProcess(answers)
        except (OSError, KeyError, subprocess.TimeoutExpired):
            answers.close()  # A fork that comes late cannot give its id, and ends.
            return None

    def retire(self) -> None:
        with suppress(OSError):
            self._socket.shutdown(socket.SHUT_WR)

    def stop(self) -> None:
        self.retire()
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(PATIENCE_SECONDS)


_server: ForkServer | None = None
_replacing = threading.Lock()


def start_fork_server() -> None:
    """On Linux alone, since macOS's libraries do not survive a fork."""
    global _server
    _server = ForkServer() if sys.platform == "linux" else None


def stop_fork_server() -> None:
    if _server:
        _server.stop()


def spawn(
    arguments: Sequence[str], gpus: str, stdin: int, output: int, watchdog: Sequence[int]
) -> subprocess.Popen[bytes] | ForkedProcess:
    """In a session of its own. A job with GPUs is not forked, since imports may already settle which it sees."""
    server = None if gpus else _current_server()
    if (
        server
        and server.wait_until_ready()
        and (forked := server.fork(arguments, [stdin, output, *watchdog]))
    ):
        return forked
    return subprocess.Popen(
        [*PYTHON, "webapp.execution.child", *arguments],
        stdin=stdin,
        stdout=output,
        stderr=output,
        env=job_variables(gpus) | {heartbeat.VARIABLE: " ".join(map(str, watchdog))},
        pass_fds=watchdog,
        start_new_session=True,
    )


def _current_server() -> ForkServer | None:
    with _replacing:
        if _server and _server.is_outdated:
            _server.retire()
            start_fork_server()
        return _server


def _installed_packages() -> set[Path]:
    """Jobs must see a package that was installed or upgraded, without a restart of their worker."""
    return {each for folder in sys.path for each in Path(folder).glob("*.dist-info")}
