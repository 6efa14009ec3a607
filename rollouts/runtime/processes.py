"""The one way to run a server: start it, read its output, notice its death, and stop all that it started."""

import asyncio
import contextlib
import os
import select
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, BinaryIO, Protocol

import psutil

TETHER = Path(__file__).with_name("tether.py")
KEPT_BYTES = 256 * 2**10
KILL_SECONDS = 30
POLL_SECONDS = 0.02


class Output(Protocol):
    def open(self) -> BinaryIO: ...


class OutputTail:
    """Keeps the end of one process's output in memory. With `echo`, all of it also goes to our standard error."""

    def __init__(self, *, echo: bool = False) -> None:
        self._echo, self._kept, self._lock = echo, b"", threading.Lock()
        self._pipe: int | None = None

    def open(self) -> BinaryIO:
        self._pipe, written = os.pipe()
        os.set_blocking(self._pipe, False)
        threading.Thread(target=self._follow, args=[self._pipe], daemon=True).start()
        return os.fdopen(written, "wb")

    def text(self) -> str:
        self._read()  # The thread may lag behind a process that has just died.
        return self._kept.decode(errors="replace")

    def _follow(self, pipe: int) -> None:
        (readable := select.poll()).register(pipe)
        while self._pipe is not None:
            readable.poll(1000)
            self._read()

    def _read(self) -> None:
        with self._lock, contextlib.suppress(BlockingIOError):
            if self._pipe is None:
                return
            if not (chunk := os.read(self._pipe, KEPT_BYTES)):
                os.close(self._pipe)
                self._pipe = None
            self._kept = (self._kept + chunk)[-KEPT_BYTES:]
            if self._echo:
                with contextlib.suppress(OSError, ValueError):
                    print(chunk.decode(errors="replace"), end="", file=sys.stderr, flush=True)


class ManagedProcess:
    def __init__(
        self,
        command: Sequence[str | Path],
        output: Output,
        *,
        stdin: str = "",
        tethered: bool = False,
        **options: Any,
    ) -> None:
        """`options` are `Popen`'s. A `tethered` command, which must be Python's, dies with us however we end."""
        self._tethered = tethered
        if tethered:
            command, options = [command[0], TETHER, *command], {**options, "process_group": 0}
        read_end, write_end = os.pipe()
        self._input = os.fdopen(write_end, "wb", buffering=0)
        with os.fdopen(read_end, "rb") as given, output.open() as written, contextlib.ExitStack() as closing:
            closing.enter_context(self._input).write(stdin.encode())
            self._process = subprocess.Popen(command, stdin=given, stdout=written, stderr=written, **options)
            if tethered:
                closing.pop_all()
        self.pid = self._process.pid

    @property
    def status(self) -> int | None:
        """Its exit code, once it has one."""
        return self._process.poll()

    async def ended(self) -> int:
        while (status := self.status) is None:  # noqa: ASYNC110
            await asyncio.sleep(POLL_SECONDS)
        return status

    def stop(self, grace_seconds: float, **how: Any) -> bool:
        """As `stop_tree`."""
        with contextlib.closing(self._input):
            is_gone = self.status is not None or stop_tree(psutil.Process(self.pid), grace_seconds, **how)
            if self._tethered:  # Those whose parent has died are no descendants any more.
                with contextlib.suppress(ProcessLookupError, PermissionError):
                    os.killpg(self.pid, signal.SIGKILL)
        with contextlib.suppress(subprocess.TimeoutExpired):
            # It shows as a zombie while its other threads still hold its memory and its ports.
            self._process.wait(KILL_SECONDS if is_gone else 0)
        return is_gone


def stop_tree(
    process: psutil.Process,
    grace_seconds: float,
    *,
    signals: Sequence[signal.Signals] = (signal.SIGTERM,),
    hurried: Callable[[], bool] = bool,
) -> bool:
    """Gives it the grace after each signal, then kills what is left of it and its descendants. Is it gone?"""
    members = {process}
    with contextlib.suppress(psutil.NoSuchProcess):
        members.update(process.children(recursive=True))
        for each in signals:
            process.send_signal(each)
            if _ends_within(process, grace_seconds, hurried):
                break
        members.update(process.children(recursive=True))
    for member in members:
        with contextlib.suppress(psutil.Error):
            member.kill()
    return _ends_within(process, KILL_SECONDS)


def describe_exit(code: int) -> str:
    if code == -signal.SIGKILL:
        return "was killed (SIGKILL), most often because the machine ran out of memory"
    if code < 0:
        return f"was ended by signal {-code} ({signal.strsignal(-code)})"
    return f"exited with code {code}"


def _ends_within(process: psutil.Process, seconds: float, hurried: Callable[[], bool] = bool) -> bool:
    # Not `wait`: in a container without an init process, nobody reaps an orphan.
    deadline = time.monotonic() + seconds
    with contextlib.suppress(psutil.NoSuchProcess):
        while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
            if hurried() or time.monotonic() > deadline:
                return False
            time.sleep(POLL_SECONDS)
    return True
