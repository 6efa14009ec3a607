"""A sandbox, and the fresh folders in which it runs commands.

sandbox = await open_sandbox(SandboxSettings(), resources.notify)
async with sandbox.workspace({"main.py": "print(1)"}) as workspace:
    result = await workspace.run(["python", "main.py"], timeout=10)
"""

import contextlib
import math
import os
import sys
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from types import MappingProxyType

from rollouts.errors import InfrastructureError
from rollouts.sandbox import bubblewrap, launcher
from rollouts.sandbox.archives import Contents
from rollouts.sandbox.folders import make_folder, private_folder, unpack_files, write_files
from rollouts.sandbox.interpreter import Interpreter
from rollouts.sandbox.running import MAX_OUTPUT_BYTES, Result, Running, launch

GATEWAY_ORIGIN = f"http://127.0.0.1:{launcher.PORT_MARK}"
"""In a variable's value, this becomes the address at which the command reaches the gateway."""
SYSTEM_PATH = ("/usr/local/bin", "/usr/bin", "/bin", "/usr/sbin", "/sbin")
NOTHING: Mapping[str, str] = MappingProxyType({})


@dataclass(frozen=True)
class Isolation:
    command: Sequence[str]
    """bubblewrap, and the namespaces that it is to make."""
    read_only: Sequence[str]
    user: int | None
    """Whom commands run as, where the service is root."""


@dataclass(frozen=True)
class Sandbox:
    interpreter: Interpreter
    isolation: Isolation | None
    """None where an administrator has allowed running without it."""
    memory_mb: int | None = None
    max_processes: int | None = None
    max_file_mb: int = 1024
    import_paths: Sequence[str] = ()
    """Folders within the working one, for `PYTHONPATH`."""

    @contextlib.asynccontextmanager
    async def workspace(self, files: Contents = NOTHING) -> AsyncIterator["Workspace"]:
        """A fresh folder with these files, which is removed when the block ends."""
        async with private_folder() as root:
            workspace = Workspace(self, root)
            await workspace.write(files)
            yield workspace

    @property
    def search_path(self) -> str:
        return os.pathsep.join((str(self.interpreter.executable.parent), *SYSTEM_PATH))

    def describe(self) -> str:
        return "isolated by bubblewrap" if self.isolation else "not isolated from the worker"


class Workspace:
    """Commands run one after another. They share the working folder, and each has its own home and /tmp."""

    def __init__(self, sandbox: Sandbox, root: Path) -> None:
        self._sandbox, self._root = sandbox, root
        self._owner = sandbox.isolation.user if sandbox.isolation else None
        self._commands = 0

    async def write(self, files: Contents, *, read_only: bool = False) -> None:
        """Adds files by relative name, in place of whatever an earlier command left under those names."""
        with _folder_faults():
            folder = make_folder(self._root / "work", self._owner)
            await unpack_files(folder, files, self._owner, read_only=read_only)

    async def run(
        self,
        command: Sequence[str],
        *,
        timeout: float,
        variables: Mapping[str, str] = NOTHING,
        attachments: Mapping[str, str] = NOTHING,
        gateway: Path | None = None,
    ) -> Result:
        """Runs a command to its end or to a limit. Raises `InfrastructureError` if it cannot be started.

        Each of `attachments` becomes a file outside the working folder, and a variable that holds its path.
        With `gateway`, a Unix socket, `GATEWAY_ORIGIN` in a variable leads there.
        """
        async with self.serve(command, variables, (), gateway, attachments, MAX_OUTPUT_BYTES) as running:
            return await running.result(timeout)

    def serve(
        self,
        command: Sequence[str],
        variables: Mapping[str, str],
        descriptors: Sequence[int],
        gateway: Path | None = None,
        attachments: Mapping[str, str] = NOTHING,
        max_output: float = math.inf,
    ) -> contextlib.AbstractAsyncContextManager[Running]:
        """Keeps a command running until the block ends. It inherits `descriptors`."""
        sandbox, work, scratch = self._sandbox, self._root / "work", self._new_scratch(attachments)
        wrapper, script = [], Path(launcher.__file__)
        if isolation := sandbox.isolation:
            wrapper = [
                *isolation.command,
                *bubblewrap.whole_view(isolation.read_only, work, scratch, gateway),
            ]
            work, scratch, script = bubblewrap.WORK, bubblewrap.SCRATCH, bubblewrap.LAUNCHER
            gateway = gateway and bubblewrap.GATEWAY
        paths = {name: str(scratch / name) for name in attachments}
        imports = os.pathsep.join(str(work / each) for each in sandbox.import_paths)
        complete = self._base_variables(scratch) | ({"PYTHONPATH": imports} if imports else {})
        complete |= {**variables, **paths}
        complete["PATH"] += f"{os.pathsep}{scratch / 'bin'}"
        plan = {
            "command": list(command),
            "variables": complete,
            "folder": str(work),
            "gateway": gateway and str(gateway),
            "descriptors": list(descriptors),
            "user": self._owner,
            "memory_bytes": (sandbox.memory_mb or 0) * 2**20,
            "processes": sandbox.max_processes or 0,
            "file_bytes": sandbox.max_file_mb * 2**20,
        }
        return launch(
            [*wrapper, str(sandbox.interpreter.executable), "-I", "-S", str(script)], plan, max_output
        )

    def _new_scratch(self, attachments: Mapping[str, str]) -> Path:
        self._commands += 1
        with _folder_faults():
            scratch = make_folder(self._root / f"scratch-{self._commands}", self._owner)
            for name in ("home", "tmp", "bin"):
                make_folder(scratch / name, self._owner)
            # A system's interpreter may only be called python3.
            (scratch / "bin" / "python").symlink_to(self._sandbox.interpreter.executable)
            write_files(scratch, attachments, self._owner)
        return scratch

    def _base_variables(self, scratch: Path) -> dict[str, str]:
        return {
            "PATH": self._sandbox.search_path,
            "HOME": str(scratch / "home"),
            "TMPDIR": "/tmp" if self._sandbox.isolation else str(scratch / "tmp"),
            "LANG": "C.UTF-8" if sys.platform == "linux" else "en_US.UTF-8",
            "OMP_NUM_THREADS": "1",  # Thread pools would fight the model for its cores.
            "PYTHONUNBUFFERED": "1",  # So that a command which is stopped has shown its output.
        }


@contextlib.contextmanager
def _folder_faults() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InfrastructureError(f"The sandbox's folder cannot be written: {error.strerror}.") from None
