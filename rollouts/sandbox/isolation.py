"""Finds the strongest isolation that works on this machine, and refuses to go without it unless allowed."""

import os
import shutil
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from rollouts.errors import CoppiceError, InfrastructureError
from rollouts.sandbox import bubblewrap
from rollouts.sandbox.config import SandboxSettings
from rollouts.sandbox.interpreter import Interpreter, find_interpreter
from rollouts.sandbox.workspace import Isolation, Sandbox

OPT_IN = "COPPICE_ALLOW_UNSANDBOXED"
CHECK_SECONDS = 60


@dataclass(frozen=True)
class IsolationResult:
    works: bool
    user: int | None = None
    problem: str = ""
    """Why the strongest isolation does not work, if it does not."""


_results: dict[tuple[str, Interpreter], IsolationResult] = {}


async def open_sandbox(settings: SandboxSettings, notify: Callable[[str], Awaitable[None]]) -> Sandbox:
    """Raises `CoppiceError` if a setting does not fit this machine, or isolation is needed and missing."""
    interpreter = await find_interpreter(settings.python)
    mounts = [bubblewrap.checked_mount(mount) for mount in settings.mounts]
    program = shutil.which("bwrap") or ""
    if (program, interpreter) not in _results:
        _results[program, interpreter] = await _probe(program, interpreter)
    finding, isolation = _results[program, interpreter], None
    if finding.works:
        isolation = _isolation(program, finding.user, interpreter, mounts, network=settings.network)
        if finding.problem:
            await notify(
                "The sandbox keeps the worker's user, root, though without its privileges, because it cannot "
                f"change to another ({finding.problem}). Run the worker as an ordinary user."
            )
    elif os.environ.get(OPT_IN) == "1":
        await notify(
            "Agents and model-written code run without isolation, and can reach this worker's files and "
            f"network: {finding.problem}. {OPT_IN}=1 allows that."
        )
    else:
        raise CoppiceError(
            f"This environment needs a sandbox, and isolation does not work on this worker: {finding.problem}. "
            "Install bubblewrap and allow user namespaces. Or, to let agents and model-written code reach "
            f"the worker's files and network, an administrator can start it with {OPT_IN}=1."
        )
    return Sandbox(interpreter, isolation, settings.memory_mb, settings.max_processes, settings.max_file_mb)


async def _probe(program: str, interpreter: Interpreter) -> IsolationResult:
    if not program:
        return IsolationResult(works=False, problem="bwrap is not on PATH")
    problem = ""
    # Root is exempt from the limit on processes, and owns the system's files even without its privileges.
    for user in (bubblewrap.NOBODY, None) if os.geteuid() == 0 else (None,):
        sandbox = Sandbox(interpreter, _isolation(program, user, interpreter, [], network=False))
        try:
            async with sandbox.workspace() as workspace:
                result = await workspace.run(["python", "-c", "pass"], timeout=CHECK_SECONDS)
            if result.exit_code == 0:
                return IsolationResult(works=True, user=user, problem=problem)
            details = f"Python {result.ending}\n{result.stderr}"
        except InfrastructureError as error:
            details = str(error)
        problem = details.strip().splitlines()[-1].rstrip(".")
    return IsolationResult(works=False, problem=problem)


def _isolation(
    program: str, user: int | None, interpreter: Interpreter, mounts: Sequence[Path], *, network: bool
) -> Isolation:
    command = [program, *bubblewrap.namespaces(user=user, network=network)]
    return Isolation(command, bubblewrap.read_only_view(interpreter, mounts), user)
