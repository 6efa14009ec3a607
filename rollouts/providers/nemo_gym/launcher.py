"""Runs our guest script in Gym's interpreter."""

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rollouts.errors import CoppiceError
from rollouts.redaction import Redactor
from rollouts.runtime.processes import ManagedProcess, OutputTail
from rollouts.sandbox.program import scrubbed_environment
from rollouts.sandbox.running import despite_cancellation

GUEST = Path(__file__).with_name("guest.py")
SHOWN_CHARS = 3000
STOP_SECONDS = 3
"""For a server to release containers and the like."""


class GymProcess(ManagedProcess):
    def __init__(self, command: list[str | Path], redact: Redactor, **options: Any) -> None:
        self._output, self._redact = OutputTail(), redact
        super().__init__(command, self._output, tethered=True, **options)

    def tail(self) -> str:
        return self._redact(self._output.text())[-SHOWN_CHARS:].strip()


@dataclass(frozen=True)
class GymLauncher:
    python: Path
    scratch: Path
    directory: Path | None
    secrets: Mapping[str, str]

    @contextlib.asynccontextmanager
    async def run(self, *arguments: str | Path, cwd: Path, **variables: str) -> AsyncIterator[GymProcess]:
        """Runs the guest script until the block ends."""
        command: list[str | Path] = [self.python, "-u", "-P", GUEST, *arguments]
        try:
            process = GymProcess(
                command, Redactor(self.secrets), cwd=cwd, env=self._environment() | variables
            )
        except (OSError, ValueError) as error:
            raise CoppiceError(f"NeMo Gym's interpreter cannot be started: {error}") from None
        try:
            yield process
        finally:
            await despite_cancellation(asyncio.to_thread(process.stop, STOP_SECONDS))

    def _environment(self) -> dict[str, str]:
        environment = {**self.secrets, **scrubbed_environment(str(self.scratch))}
        environment.pop("PYTHONPATH", None)  # Ours is for another interpreter.
        return environment | {
            "PATH": os.pathsep.join([str(self.python.parent), environment.get("PATH", os.defpath)]),
            "NEMO_GYM_EXTRA_ROOTS": str(self.directory or ""),
            # Gym would keep these beside each server's code.
            "HF_HOME": str(self.scratch / "huggingface"),
            "HF_DATASETS_CACHE": str(self.scratch / "huggingface"),
            "DO_NOT_TRACK": "1",
            "WANDB_ERROR_REPORTING": "false",  # Every server imports wandb.
        }
