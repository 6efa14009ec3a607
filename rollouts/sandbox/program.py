"""The service's side of the sandbox: starts users' code, asks it things, and kills it at its deadline.

This contains accidents (a loop, a leak, a crash) and keeps the service's secrets out of the code's
environment. Unless it is given a `Sandbox`, it is no defence against hostile code, which runs as the
worker's user.
"""

import asyncio
import contextlib
import json
import os
import signal
import socket
import sys
import tempfile
from collections.abc import AsyncIterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from rollouts.errors import CoppiceError, InfrastructureError
from rollouts.sandbox.archives import Contents
from rollouts.sandbox.codebase import Codebase
from rollouts.sandbox.config import Limits
from rollouts.sandbox.folders import unpack_files
from rollouts.sandbox.workspace import Sandbox

SERVER = Path(__file__).with_name("server.py")
FILES = "files"
MAX_MESSAGE_BYTES = 64 * 2**20
LOAD_SECONDS = 120
MAX_ISOLATED_PROCESSES = 8192
JOB_MARK = "_COPPICE_JOB"
"""By this variable a job finds the processes that have left its session."""
INHERITED_VARIABLES = (
    JOB_MARK,
    "PATH",
    "PYTHONPATH",
    "LANG",
    "LC_ALL",
    "TZ",
    "SSL_CERT_FILE",
    "SSL_CERT_DIR",
)


class Process:
    """One fork of a program. It answers one question at a time."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter, timeout: float) -> None:
        self._reader, self._writer, self._timeout = reader, writer, timeout
        self.pid: int | None = None
        self.alive, self._question = True, 0

    @classmethod
    async def connect(cls, connection: socket.socket, timeout: float) -> Self:
        return cls(*await asyncio.open_unix_connection(sock=connection, limit=MAX_MESSAGE_BYTES), timeout)

    async def ask(self, method: str, **arguments: Any) -> Any:
        """Calls a method of the host. Raises `InfrastructureError` if it raises, dies or takes too long."""
        return await self.exchange({"method": method, "arguments": arguments}, self._timeout)

    async def exchange(self, message: Any, timeout: float) -> Any:
        try:
            async with asyncio.timeout(timeout):
                if message is not None:
                    self._question += 1
                    self._writer.write(json.dumps([self._question, message]).encode() + b"\n")
                    await self._writer.drain()
                answer = self._own_answer(await self._reader.readuntil())
        except BaseException as error:
            self.kill()  # Its late answer would be taken for the next question's.
            if isinstance(error, TimeoutError):
                raise InfrastructureError(f"It was killed at its deadline of {timeout:g} s.") from None
            if isinstance(error, asyncio.LimitOverrunError):
                raise InfrastructureError(f"Its answer is over {MAX_MESSAGE_BYTES >> 20} MiB.") from None
            if isinstance(error, asyncio.IncompleteReadError | ConnectionError):
                raise InfrastructureError("Its process died: it crashed, exited or was killed.") from None
            raise
        if answer.get("spent"):  # It may hold a leak that would fail every later question too.
            self.kill()
        if "error" in answer:
            raise InfrastructureError(answer["error"])
        return answer["value"]

    @property
    def is_ready(self) -> bool:
        return self.alive and not self._reader.at_eof()

    def _own_answer(self, line: bytes) -> dict[str, Any]:
        with contextlib.suppress(ValueError):
            match json.loads(line):
                case [self._question, dict(answer)]:
                    return answer
        raise InfrastructureError(
            "Its answer was not to the question asked. Did it write to a descriptor of ours?"
        )

    def kill(self) -> None:
        if self.alive and self.pid is not None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)
        self.alive = False
        self._writer.transport.abort()


class Program:
    """A user's code, loaded beside the class `Host(module, **options)` of the module named by `host`.

    Without `host`, the code defines that class itself. With `sandbox`, all its processes share one workspace.
    With `codebase`, they share one copy of its files, which is read-only so that no rollout changes another's.
    """

    description: Any
    """What the host's `describe()` returned."""

    def __init__(
        self,
        label: str,
        host: str | None,
        code: str,
        options: dict[str, Any],
        limits: Limits,
        secrets: Mapping[str, str],
        sandbox: Sandbox | None = None,
        codebase: Codebase | None = None,
    ) -> None:
        self._label, self._limits, self._secrets = label, limits, secrets
        self._setup = {"host": host, "code": code, "options": options, "memory_mb": limits.memory_mb}
        self._files: Contents = {}
        self._python = codebase.python if codebase else None
        if codebase and codebase.everything:
            self._files = {f"{FILES}/{name}": content for name, content in codebase.everything.items()}
            self._setup["files"] = {
                "folder": FILES,
                "import_paths": codebase.import_paths(),
                "is_project": codebase.is_project,
            }
        if self._python or sandbox:  # Our package may not be installed there.
            self._setup["package"] = str(SERVER.parents[1])
        self._sandbox, self._isolated = sandbox, bool(sandbox and sandbox.isolation)
        self._idle: list[Process] = []
        self._forking = asyncio.Lock()

    async def __aenter__(self) -> Self:
        await self._load()
        return self

    async def _load(self) -> None:
        async with contextlib.AsyncExitStack() as stack:
            self._control, theirs = socket.socketpair()
            stack.enter_context(self._control)
            with theirs:
                if self._sandbox:
                    await self._start_in(self._sandbox, stack, theirs.fileno())
                else:
                    await self._start(stack, theirs.fileno())
            stack.callback(self._kill_idle)
            loader = await Process.connect(self._control.dup(), self._limits.timeout)
            try:
                setup = {**self._setup, "isolated": self._isolated}
                self.description = await loader.exchange(setup, max(LOAD_SECONDS, self._limits.timeout))
            except InfrastructureError as error:
                raise CoppiceError(f"{self._label} could not be loaded. {error}") from None
            finally:
                loader.kill()
            self._resources = stack.pop_all()

    async def __aexit__(self, *_: object) -> None:
        await self._resources.aclose()

    @contextlib.asynccontextmanager
    async def process(self, *, reuse: bool = False) -> AsyncIterator[Process]:
        """A fresh process that ends with the block or, with `reuse`, one from a pool of those still alive."""
        while self._idle and not self._idle[-1].is_ready:
            self._idle.pop().kill()
        process = self._idle.pop() if reuse and self._idle else await self._fork()
        try:
            yield process
        finally:
            if reuse and process.alive:
                self._idle.append(process)
            else:
                process.kill()

    async def _fork(self) -> Process:
        async with self._forking:  # One at a time, so the control socket's buffer cannot fill.
            try:
                return await self._request_fork()
            except (OSError, InfrastructureError):  # The fork server is gone, perhaps for lack of memory.
                await self._resources.aclose()
                await self._load()
            try:
                return await self._request_fork()
            except OSError as error:
                raise InfrastructureError(f"Its process could not be started: {error}") from None

    async def _request_fork(self) -> Process:
        ours, theirs = socket.socketpair()
        with theirs, contextlib.ExitStack() as unused:
            unused.enter_context(ours)
            socket.send_fds(self._control, [b"."], [theirs.fileno()])
            unused.pop_all()
        process = await Process.connect(ours, self._limits.timeout)
        pid = await process.exchange(None, LOAD_SECONDS)
        process.pid = None if self._isolated else pid
        return process

    async def _start(self, stack: contextlib.AsyncExitStack, control: int) -> None:
        # A fork that was given up as it began may still be making its own folder in there.
        folder = stack.enter_context(
            tempfile.TemporaryDirectory(prefix="coppice-code-", ignore_cleanup_errors=True)
        )
        try:
            await unpack_files(Path(folder), self._files, None, read_only=True)
        except OSError as error:
            raise CoppiceError(f"{self._label} could not be given its files: {error.strerror}.") from None
        command = [sys.executable, "-u", "-m", "rollouts.sandbox.server"]
        variables = scrubbed_environment(folder)
        if self._python:
            command = [str(self._python), "-u", str(SERVER)]
            variables["PATH"] = os.pathsep.join([str(self._python.parent), variables.get("PATH", os.defpath)])
            variables.pop("PYTHONPATH", None)
        server = await asyncio.create_subprocess_exec(
            *(*command, str(control)),
            pass_fds=[control],
            stdin=asyncio.subprocess.DEVNULL,
            cwd=folder,
            env={**self._secrets, **variables},
        )
        stack.push_async_callback(_stop, server)

    async def _start_in(self, sandbox: Sandbox, stack: contextlib.AsyncExitStack, control: int) -> None:
        # Each fork has a memory limit of its own. One over all of them would end every rollout at once.
        shared = replace(sandbox, memory_mb=None, max_processes=MAX_ISOLATED_PROCESSES)
        files = {"coppice_server.py": SERVER.read_text()}
        workspace = await stack.enter_async_context(shared.workspace(files))
        await workspace.write(self._files, read_only=True)
        command = ["python", "coppice_server.py", str(control)]
        await stack.enter_async_context(workspace.serve(command, self._secrets, [control]))

    def _kill_idle(self) -> None:
        while self._idle:
            self._idle.pop().kill()


async def _stop(server: asyncio.subprocess.Process) -> None:
    with contextlib.suppress(ProcessLookupError):
        server.kill()
    await server.wait()


def scrubbed_environment(folder: str) -> dict[str, str]:
    inherited = {name: os.environ[name] for name in INHERITED_VARIABLES if name in os.environ}
    # One thread each: thread pools do not survive a fork, and would fight the model for its cores.
    return {**inherited, "HOME": folder, "TMPDIR": folder, "OMP_NUM_THREADS": "1", "PYTHONUTF8": "1"}
