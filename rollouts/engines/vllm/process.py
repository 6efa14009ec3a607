"""The processes of a server that the worker starts."""

import asyncio
import contextlib
import re
import signal
import socket
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from rollouts.engines.vllm.command import server_arguments, server_variables
from rollouts.engines.vllm.install import HOW_TO_INSTALL, vllm_python
from rollouts.engines.vllm.serving import Serving
from rollouts.errors import CoppiceError
from rollouts.runtime.processes import ManagedProcess, OutputTail, describe_exit
from rollouts.sandbox.running import despite_cancellation

SHOWN_CHARS = 1500
STOP_SECONDS = 5
"""For it to release its shared memory."""
LOG_PREFIX = re.compile(r"^(\(\w+ pid=\d+\) )*(ERROR [\d\- :]+\[\S+\] ?)?", re.MULTILINE)
ERROR = re.compile(r"^([\w.]*(?:Error|Exception)|\S.*: error): .+(?:\n[ ]+\S.*){0,2}", re.MULTILINE)
CONSEQUENCE = re.compile("See root cause|See stack trace|EngineDeadError")


class VllmProcess:
    """It may be started again after it has been stopped, and keeps its address."""

    def __init__(self, serving: Serving, python: Path, port: int, scratch: Path) -> None:
        self.url = f"http://127.0.0.1:{port}"
        self._python, self._scratch = python, scratch
        self._port, self._arguments = port, server_arguments(serving, port)
        self._variables = server_variables(serving, python, scratch)
        self._process: ManagedProcess | None = None
        self._output = OutputTail()

    def change(self, serving: Serving) -> None:
        """For its next start."""
        self._arguments = server_arguments(serving, self._port)

    def start(self) -> None:
        command, self._output = [str(self._python), *self._arguments], OutputTail(echo=True)
        try:
            self._process = ManagedProcess(
                command, self._output, tethered=True, cwd=self._scratch, env=self._variables
            )
        except OSError as error:
            raise CoppiceError(
                f"vLLM's interpreter {self._python} cannot be run: {error.strerror}. {HOW_TO_INSTALL}"
            ) from None

    async def stop(self) -> None:
        process, self._process = self._process, None
        if process:
            await despite_cancellation(asyncio.to_thread(process.stop, STOP_SECONDS))

    def ending(self) -> str | None:
        """How it ended, if it has."""
        if self._process is None or (code := self._process.status) is None:
            return None
        return f"it {describe_exit(code)}" + ("" if code == -signal.SIGKILL else f": {self.last_words()}")

    def explain(self, symptom: Exception) -> str:
        """It may go on answering for a while after its engine has died."""
        error = self._last_error()
        return self.ending() or (f"{symptom}. Its last error was {error}" if error else str(symptom))

    def last_words(self) -> str:
        return self._last_error() or "\n".join(self._log().splitlines()[-5:])[-SHOWN_CHARS:] or "no output"

    def _last_error(self) -> str | None:
        errors = [found[0] for found in ERROR.finditer(self._log()) if not CONSEQUENCE.search(found[0])]
        return errors[-1][:SHOWN_CHARS].strip() if errors else None

    def _log(self) -> str:
        return LOG_PREFIX.sub("", self._output.text()).strip()


@contextlib.contextmanager
def prepared_process(serving: Serving) -> Iterator[VllmProcess]:
    if not (python := vllm_python()):
        raise CoppiceError(f"vLLM is not installed. {HOW_TO_INSTALL}")
    with socket.socket() as claim, TemporaryDirectory(prefix="vllm-", ignore_cleanup_errors=True) as scratch:
        # Bound but not listening: the server can take the port, and nobody else is given it meanwhile.
        claim.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        claim.bind(("127.0.0.1", 0))
        yield VllmProcess(serving, python, claim.getsockname()[1], Path(scratch))
