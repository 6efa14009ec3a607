"""Keeps the user's interpreter running, and has it fork a process for each rollout."""

import asyncio
import contextlib
import os
import socket
from collections.abc import AsyncIterator
from dataclasses import replace
from pathlib import Path
from typing import Self

import rollouts
from rollouts.errors import CoppiceError, InfrastructureError
from rollouts.providers.base import Resources
from rollouts.providers.openenv.harness.config import HarnessSettings
from rollouts.providers.openenv.harness.guest import server
from rollouts.redaction import Redactor
from rollouts.sandbox.config import SandboxSettings
from rollouts.sandbox.interpreter import find_interpreter
from rollouts.sandbox.isolation import open_sandbox
from rollouts.sandbox.program import LOAD_SECONDS, MAX_ISOLATED_PROCESSES, Process
from rollouts.sandbox.running import despite_cancellation
from rollouts.sandbox.workspace import GATEWAY_ORIGIN, Sandbox

NO_TELEMETRY = {"GRADIO_ANALYTICS_ENABLED": "False", "HF_HUB_DISABLE_TELEMETRY": "1", "DO_NOT_TRACK": "1"}


class ForkServer:
    hooks: list[str]
    """Those that the user's code defines."""
    origin: str | None
    """Where an isolated agent reaches the gateway."""

    def __init__(self, config: HarnessSettings, resources: Resources) -> None:
        self._config, self._resources = config, resources
        self._running = contextlib.AsyncExitStack()
        self._forking = asyncio.Lock()

    async def __aenter__(self) -> Self:
        self.sandbox = await _sandbox(self._config, self._resources)
        await self._start()
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._running.aclose()

    @contextlib.asynccontextmanager
    async def process(self) -> AsyncIterator[Process]:
        """When the block ends, its session has been closed and all that it started has ended."""
        talk, lifeline = await self._fork()
        with lifeline, contextlib.ExitStack() as stack:
            try:
                process = await Process.connect(talk, self._config.timeout)
                stack.callback(process.kill)
                yield process
            finally:
                await despite_cancellation(_let_go(lifeline))

    async def _fork(self) -> tuple[socket.socket, socket.socket]:
        async with self._forking:
            try:
                return await self._request_fork()
            except OSError:  # An agent that kills every process in sight must not end the run.
                await self._running.aclose()
                await self._start()
            try:
                return await self._request_fork()
            except OSError as error:
                raise InfrastructureError(f"The session factory's process has died: {error}") from None

    async def _request_fork(self) -> tuple[socket.socket, socket.socket]:
        with contextlib.ExitStack() as ours, contextlib.ExitStack() as theirs:
            talk, lifeline = socket.socketpair(), socket.socketpair()
            for pair in (talk, lifeline):
                ours.enter_context(pair[0])
                theirs.enter_context(pair[1])
            while True:
                try:
                    socket.send_fds(self._control, [b"."], [talk[1].fileno(), lifeline[1].fileno()])
                    break
                except BlockingIOError:  # It is behind with its forks.
                    await asyncio.sleep(0.01)
            ours.pop_all()
            return talk[0], lifeline[0]

    async def _start(self) -> None:
        config, gateway = self._config, self._resources.gateway
        paths = os.pathsep.join(str(Path(path).expanduser()) for path in config.python_path)  # noqa: ASYNC240
        variables = {**NO_TELEMETRY, **self._resources.secrets, "PYTHONPATH": paths, "PYTHONUTF8": "1"}
        relayed = config.mode == "loop_owning" and self.sandbox.isolation and not config.network
        if relayed:
            await gateway.origin()
            variables[server.ORIGIN_VARIABLE] = GATEWAY_ORIGIN
        async with contextlib.AsyncExitStack() as stack:
            workspace = await stack.enter_async_context(self.sandbox.workspace(_guest_files()))
            self._control, theirs = socket.socketpair()
            stack.enter_context(self._control)
            with theirs:
                command = ["python", "-m", server.__name__, str(theirs.fileno())]
                running = await stack.enter_async_context(
                    workspace.serve(
                        command, variables, [theirs.fileno()], gateway.socket_path if relayed else None
                    )
                )
            loader = await Process.connect(self._control.dup(), config.timeout)
            options = {
                "factory": config.factory,
                "options": config.factory_options,
                "adapter": config.adapter,
            }
            setup = {"code": config.code, "memory_mb": config.memory_mb, "options": options}
            try:
                loaded = await loader.exchange(setup, max(LOAD_SECONDS, config.timeout))
            except InfrastructureError as error:
                result = await running.result(timeout=0.2)
                log = Redactor(self._resources.secrets)(result.stderr)[-2000:]
                raise CoppiceError(
                    f"The session factory could not be loaded. {error}\n{log}".strip()
                ) from None
            finally:
                loader.kill()
            self.hooks, self.origin = loaded["hooks"], loaded["origin"]
            self._running = stack.pop_all()


async def _sandbox(config: HarnessSettings, resources: Resources) -> Sandbox:
    if config.mode == "white_box" and not config.isolate:
        return Sandbox(await find_interpreter(config.python), isolation=None)
    mounts = [*config.mounts, *config.python_path]
    settings = SandboxSettings(python=config.python, mounts=mounts, network=config.network)
    # Each process has a memory limit of its own. One over all of them would end every rollout at once.
    sandbox = await open_sandbox(settings, resources.notify)
    return replace(sandbox, memory_mb=None, max_processes=MAX_ISOLATED_PROCESSES)


async def _let_go(lifeline: socket.socket) -> None:
    lifeline.setblocking(False)
    with contextlib.suppress(OSError):
        lifeline.shutdown(socket.SHUT_WR)
        async with asyncio.timeout(2 * server.CLOSE_SECONDS):
            await asyncio.get_running_loop().sock_recv(lifeline, 1)


def _guest_files() -> dict[str, str]:
    """Our modules that the guest imports, in packages emptied of all that needs our dependencies."""
    root = Path(rollouts.__file__).parent
    shared = (root / "sandbox" / name for name in ("images.py", "launcher.py", "server.py", "values.py"))
    sources = {
        path.relative_to(root.parent): path for path in (*Path(server.__file__).parent.glob("*.py"), *shared)
    }
    packages = {f"{folder}/__init__.py": "" for name in sources for folder in name.parents[:-1]}
    return packages | {str(name): path.read_text(encoding="utf-8") for name, path in sources.items()}
