"""Installs vLLM's official wheel into an environment of its own, once for each user."""

import platform
import shutil
import subprocess
import sys
from pathlib import Path

from rollouts.engines.vllm.install import COMPLETE, VLLM_VERSION, vllm_environment
from rollouts.errors import CoppiceError
from webapp.local.support import exclusively, tell

INSTALL_SECONDS = 3600
REQUIREMENT = f"vllm=={VLLM_VERSION}"


def install_vllm() -> None:
    if platform.system() != "Linux":
        raise CoppiceError(
            "vLLM's official wheel runs only on Linux. The torch engine needs no installation."
        )
    folder = vllm_environment()
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with exclusively(Path(f"{folder}.lock"), "installing vLLM", INSTALL_SECONDS):
            if not (folder / COMPLETE).exists():
                _build(folder)
    except OSError as error:
        raise CoppiceError(f"vLLM could not be installed in {folder}: {error.strerror}.") from error
    tell(f"vLLM {VLLM_VERSION} is installed in {folder}.")


def _build(folder: Path) -> None:
    tell(f"Installing vLLM {VLLM_VERSION} into {folder}. With its CUDA libraries it is several GB.")
    python = folder / "bin" / "python"
    try:
        _run("venv", sys.executable, "-P", "-m", "venv", "--clear", folder)
        # Without a wheel that fits, pip would compile vLLM for hours.
        _run("pip", python, "-I", "-m", "pip", "install", "--only-binary=vllm", REQUIREMENT)
    except BaseException:
        shutil.rmtree(folder, ignore_errors=True)
        raise
    (folder / COMPLETE).touch()


def _run(step: str, *command: str | Path) -> None:
    try:
        code = subprocess.call(command, stdin=subprocess.DEVNULL, stdout=2, timeout=INSTALL_SECONDS)
    except subprocess.TimeoutExpired:
        raise CoppiceError(f"vLLM was not installed: {step} took more than {INSTALL_SECONDS} s.") from None
    if code:
        raise CoppiceError(f"vLLM was not installed: {step} ended with status {code}. Its output says why.")
