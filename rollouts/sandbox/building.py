"""Builds an interpreter with uv, once for each set of requirements on a worker."""

import sys
import time
from collections.abc import Callable, Mapping
from pathlib import Path

from filelock import AcquireReturnProxy, FileLock, Timeout
from uv import find_uv_bin

from rollouts.errors import CoppiceError
from rollouts.redaction import Redactor
from rollouts.runtime.processes import ManagedProcess, OutputTail
from rollouts.runtime.progress import moved
from rollouts.sandbox.folders import remove, write_files
from rollouts.sandbox.package_index import uv_settings
from rollouts.sandbox.requirements import Requirements

BUILD_SECONDS = 1800
REPORT_SECONDS = 5
POLL_SECONDS = 0.05
KEPT_CHARS = 3000
# So that uv can be tethered to us. What it makes must be readable by a sandbox's user.
EXEC = "import os, sys; os.umask(0o022); os.execv(sys.argv[1], sys.argv[1:])"


def built_python(
    requirements: Requirements,
    cache: Path,
    secrets: Mapping[str, str],
    report: Callable[[str], None],
    seconds: float = BUILD_SECONDS,
) -> Path:
    """An interpreter is there whole or not at all: it is made under another name, and then renamed."""
    folder = cache / requirements.key()
    if (python := folder / "bin" / "python").exists():
        return python
    build = _Build(folder.with_suffix(".partial"), secrets, report, seconds)
    try:
        cache.mkdir(parents=True, exist_ok=True)
        with build.locked(FileLock(folder.with_suffix(".lock"))):
            if not python.exists():
                try:
                    made = build.make(requirements)
                    remove(folder)  # Its base interpreter may be gone.
                    made.rename(folder)
                finally:
                    remove(build.scratch)
    except OSError as error:
        raise CoppiceError(f"The environment's interpreter cannot be written to {cache}: {error}.") from None
    return python


class _Build:
    def __init__(
        self, scratch: Path, secrets: Mapping[str, str], report: Callable[[str], None], seconds: float
    ) -> None:
        self.scratch, self._report, self._seconds = scratch, report, seconds
        self._began, self._reported = time.monotonic(), -float("inf")
        self._redact = Redactor(secrets)
        variables, self._index_options = uv_settings()
        # Beside the interpreters, so that they share their packages' files by hard links.
        usual = {"UV_CACHE_DIR": str(scratch.parent.parent / "uv-cache"), "NO_COLOR": "1"}
        self._variables = {**usual, **secrets, **variables}

    def locked(self, lock: FileLock) -> AcquireReturnProxy:
        while True:
            try:
                return lock.acquire(timeout=0)
            except Timeout:
                self._pause("waiting for another job that installs the same")

    def make(self, requirements: Requirements) -> Path:
        remove(self.scratch)  # One that was killed has left it.
        self.scratch.mkdir()
        write_files(self.scratch, requirements.files, None)
        made, sources = self.scratch / "python", []
        self._uv(self.scratch, "venv", "--no-project", "--relocatable", "--python", requirements.python, made)
        python = made / "bin" / "python"
        for manifest in (self.scratch / each for each in requirements.manifests):
            if manifest.suffix == ".toml" and manifest.with_name("uv.lock").exists():
                options = ["--frozen", "--no-default-groups", "--no-emit-project", "--no-hashes", "--quiet"]
                manifest = manifest.with_name("requirements.locked.txt")
                self._uv(manifest.parent, "export", *options, "--python", python, "-o", manifest.name)
            sources += ["-r", str(manifest)]
        # The sandbox cannot write bytecode, and the folder of an editable package is about to be removed.
        options = ["--compile-bytecode", "--no-editable", *self._index_options, *requirements.packages]
        folder = self.scratch / requirements.manifests[0].parent
        self._uv(folder, "pip", "install", "--python", python, *sources, *options)
        return made

    def _uv(self, folder: Path, *arguments: str | Path) -> None:
        output, command = OutputTail(echo=True), [sys.executable, "-I", "-c", EXEC, find_uv_bin()]
        process = ManagedProcess(
            [*command, *arguments], output, tethered=True, cwd=folder, env=self._variables
        )
        try:
            while process.status is None:
                self._pause(self._said(output).rpartition("\n")[2].strip()[:100] or "starting uv")
            if process.status:
                said = self._said(output)[-KEPT_CHARS:]
                raise CoppiceError(f"The environment's packages could not be installed. uv said:\n{said}")
        finally:
            process.stop(0)

    def _said(self, output: OutputTail) -> str:
        """Redacted before it is cut, which could leave half a secret."""
        return self._redact(output.text()).replace(f"{self.scratch}/", "").strip()

    def _pause(self, doing: str) -> None:
        if (taken := time.monotonic() - self._began) > self._seconds:
            raise CoppiceError(
                f"The environment's packages were not installed after {self._seconds:g} s (last: {doing}). "
                "What has been downloaded is kept, so another try gets further."
            )
        if taken > self._reported + REPORT_SECONDS:
            self._reported = taken
            self._report(f"Installing packages, {taken:.0f} s: {doing}")
            moved()  # The deadline guards this, and not the watchdog.
        time.sleep(POLL_SECONDS)
