"""The life of one server process: start, wait until it answers, stop, and clear up after a crash."""

import signal
import socket
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, Protocol

import psutil

from rollouts.errors import CoppiceError
from rollouts.runtime.processes import ManagedProcess, describe_exit, stop_tree
from webapp.local.account import Account

LOOPBACK = "127.0.0.1"
START_SECONDS = 120.0  # Crash recovery on a slow disk is the longest case.
STOP_SECONDS = 20.0
START_ATTEMPTS = 5
MAX_LOG_BYTES = 16 * 2**20

# Another program took the port first, or the children of a killed server have not ended yet.
PASSING_FAILURES = ("Address already in use", "Address in use", "is still in use")


class Log:
    """A server's log file, from the point at which this object was made."""

    def __init__(self, path: Path) -> None:
        path.parent.mkdir(mode=0o700, exist_ok=True)
        if path.exists() and path.stat().st_size > MAX_LOG_BYTES:
            path.replace(path.with_suffix(".log.1"))
        path.touch(mode=0o600)
        self.path = path
        self._start = path.stat().st_size

    def open(self) -> BinaryIO:
        return self.path.open("ab")

    def tail(self) -> str:
        with self.path.open("rb") as file:
            file.seek(self._start)
            return "\n".join(file.read().decode(errors="replace").splitlines()[-15:])

    def failure(self, cause: str) -> CoppiceError:
        return CoppiceError(f"{cause}. The end of {self.path}:\n{self.tail() or '(empty)'}")

    def death(self, name: str, code: int | None) -> CoppiceError | None:
        """None while the process, whose exit code this is, has none."""
        return None if code is None else self.failure(f"{name} {describe_exit(code)}")


class Restartable(Protocol):
    name: str

    def death(self) -> CoppiceError | None: ...

    def restart(self) -> None: ...


@dataclass(frozen=True)
class ServerCommand:
    command: Sequence[str | Path]
    stdin: str = ""  # Unlike arguments, this is hidden from other users.


@dataclass(frozen=True)
class LocalServer:
    name: str
    folder: Path  # Its working folder, by which a left-over process is recognised.
    pid_file: Path  # Written by the server itself, with the pid on the first line.
    program_names: tuple[str, ...]
    stop_signals: tuple[signal.Signals, ...]  # From gentle to firm.

    @contextmanager
    def running(
        self,
        launch: Callable[[int], ServerCommand],
        answers: Callable[[int], bool],
        account: Account,
        log_file: Path,
        preferred_port: int | None,
        kept: list[Restartable] | None = None,
    ) -> Iterator[int]:
        """Yield the server's port once it answers there. It is added to `kept`, for whoever restarts the dead."""
        process = RunningServer(self, launch, answers, account, log_file)
        try:
            process.start(free_port(None if attempt else preferred_port) for attempt in range(START_ATTEMPTS))
            if kept is not None:
                kept.append(process)
            yield process.port
        finally:
            process.stop()

    def stop_left_over(self) -> None:
        """Stop the server of an owner that was killed. Call this only with the home's lock held."""
        try:
            first_line = self.pid_file.read_text(errors="replace").partition("\n")[0]
        except FileNotFoundError:
            return
        with suppress(ValueError, psutil.NoSuchProcess, psutil.AccessDenied):
            process = psutil.Process(int(first_line))
            if self._is_ours(process):
                self.check_stopped(process.pid, stop_tree(process, STOP_SECONDS, signals=self.stop_signals))
        self.pid_file.unlink(missing_ok=True)

    def _is_ours(self, process: psutil.Process) -> bool:
        """Pids are reused, and a copied home has the pid files of the original."""
        if not process.name().startswith(self.program_names):
            return False
        # Redis overwrites its arguments, and a container's root may not see another user's working folder.
        return str(self.folder) in process.cmdline() or Path(process.cwd()) == self.folder

    def check_stopped(self, pid: int, is_gone: bool) -> None:
        if not is_gone:
            raise CoppiceError(f"{self.name} (process {pid}) does not stop, even when killed.")


class RunningServer:
    def __init__(
        self,
        server: LocalServer,
        launch: Callable[[int], ServerCommand],
        answers: Callable[[int], bool],
        account: Account,
        log_file: Path,
    ) -> None:
        self._server, self._launch, self._answers, self._account = server, launch, answers, account
        self.name, self.port, self._log = server.name, 0, Log(log_file)
        self._child: ManagedProcess | None = None

    def start(self, ports: Iterable[int]) -> None:
        """Tries the next port after each failure that may pass."""
        for attempt, port in enumerate(ports):
            self.port, self._log = port, Log(self._log.path)
            child = self._child = self._spawn(self._launch(port))
            if self._comes_up(child):
                return
            if not any(text in self._log.tail() for text in PASSING_FAILURES):
                break
            time.sleep(0.5 * attempt)
        raise self._log.failure(f"{self.name} ended with status {child.status} while starting")

    def death(self) -> CoppiceError | None:
        return self._log.death(self.name, self._child.status if self._child else None)

    def restart(self) -> None:
        """On the same port, which every other process knows."""
        self._server.stop_left_over()
        self.start([self.port] * START_ATTEMPTS)

    def stop(self) -> None:
        if child := self._child:
            self._server.check_stopped(child.pid, child.stop(STOP_SECONDS, signals=self._server.stop_signals))

    def _spawn(self, launch: ServerCommand) -> ManagedProcess:
        options = {"cwd": self._server.folder, **self._account.process_options()}
        try:
            return ManagedProcess(launch.command, self._log, stdin=launch.stdin, **options)
        except OSError as error:
            raise CoppiceError(f"{self.name} could not be started: {error}") from error

    def _comes_up(self, child: ManagedProcess) -> bool:
        deadline = time.monotonic() + START_SECONDS
        while child.status is None:
            if self._answers(self.port):
                return True
            if time.monotonic() > deadline:
                raise self._log.failure(f"{self.name} did not answer within {START_SECONDS:.0f} s")
            time.sleep(0.03)
        return False


def free_port(preferred: int | None = None) -> int:
    """`preferred` if it is free, so that clients that outlive a restart can reconnect."""
    with socket.socket() as candidate:
        candidate.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            candidate.bind((LOOPBACK, preferred or 0))
        except OSError:
            candidate.bind((LOOPBACK, 0))
        return int(candidate.getsockname()[1])
