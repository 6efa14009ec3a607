"""Where vLLM is installed. It pins its own torch and transformers, so it has an environment of its own."""

import importlib.util
import os
import shutil
import sys
from pathlib import Path

VLLM_VERSION = "0.36.0"
"""What `coppice install-vllm` installs."""
SUPPORTED_VERSIONS = (VLLM_VERSION, "0.32.0")
"""Newest first. An earlier Coppice may have installed any of them."""
COMPLETE = ".complete"
HOW_TO_INSTALL = "Run `coppice install-vllm` on the worker, or name an interpreter in COPPICE_VLLM_PYTHON."
HOW_TO_COMPILE = (
    "Install gcc and Python's headers (build-essential and python3-dev), or name a compiler in CC."
)


def vllm_environment(version: str = VLLM_VERSION) -> Path:
    """Where `coppice install-vllm` puts it."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser()
    return cache / "coppice" / f"vllm-{version}"


def vllm_python() -> Path | None:
    """The interpreter that runs the server, or None where vLLM is not installed."""
    if named := os.environ.get("COPPICE_VLLM_PYTHON"):
        return Path(named).expanduser().absolute()  # Resolving its link would leave its environment.
    for folder in map(vllm_environment, SUPPORTED_VERSIONS):
        if (folder / COMPLETE).exists():
            return folder / "bin" / "python"
    return Path(sys.executable) if importlib.util.find_spec("vllm") else None


def server_path(python: Path) -> str:
    return os.pathsep.join([str(python.parent), os.environ.get("PATH", os.defpath)])


def has_c_compiler(python: Path) -> bool:
    """On a GPU, Triton builds a launcher for each of the server's kernels with the first of these."""
    names = [os.environ["CC"]] if os.environ.get("CC") else ["gcc", "clang"]
    return any(shutil.which(name, path=server_path(python)) for name in names)
