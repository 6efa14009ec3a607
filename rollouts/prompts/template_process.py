"""A process for the templates that compute.

Jinja's sandbox keeps a template from reaching anything, but not from looping for ever or filling the memory.
There are too many ways to do either for a list of them to be complete, so the system sets the limits.
"""

import contextlib
import json
import pickle
import signal
import subprocess
import sys
import threading
from typing import Any

from rollouts.prompts import template_host
from rollouts.types import Row


class TemplateProcess:
    """It starts when it is first needed, and anew after a template has ended it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None

    def render(self, template: str, row: Row) -> str:
        """Raises `ValueError` with the reason why the template failed."""
        seconds = template_host.MAX_CPU_SECONDS
        request = pickle.dumps((template, row, seconds))
        with self._lock:
            if self._process and self._process.poll() is not None:
                self.close()
            self._process = self._process or subprocess.Popen(
                [sys.executable, "-P", template_host.__file__], stdin=subprocess.PIPE, stdout=subprocess.PIPE
            )
            process: Any = self._process
            try:
                process.stdin.write(request)
                process.stdin.flush()
                reply = json.loads(process.stdout.readline())
            except (OSError, ValueError):
                self.close()
                if process.returncode == -signal.SIGPROF:
                    raise ValueError(f"it computed for longer than the limit of {seconds:g} s") from None
                raise ValueError(f"its process ended with code {process.returncode}") from None
            except BaseException:  # An interruption: the next template would be given this one's reply.
                self.close()
                raise
        if "error" in reply:
            raise ValueError(reply["error"])
        return str(reply["text"])

    def close(self) -> None:
        process, self._process = self._process, None
        if process:
            with contextlib.suppress(OSError), process:
                process.kill()
