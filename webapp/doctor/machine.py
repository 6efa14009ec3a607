"""Checks of this machine, which need no instance."""

import asyncio
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import httpx

from rollouts.engines.vllm.install import (
    HOW_TO_COMPILE,
    HOW_TO_INSTALL,
    SUPPORTED_VERSIONS,
    has_c_compiler,
    vllm_python,
)
from rollouts.errors import CoppiceError
from rollouts.sandbox.config import SandboxSettings
from rollouts.sandbox.isolation import OPT_IN, open_sandbox
from webapp.doctor.diagnosis import Diagnosis, first_line
from webapp.local.conda import programs_folder
from webapp.local.postgres_folder import check_link, postgres_folder
from webapp.workers import hardware

LEAST_FREE_BYTES = 2**30
AMPLE_FREE_BYTES = 20 * 2**30
HUB_SECONDS = 10
ASK_TORCH = "import torch; print(torch.__version__, torch.cuda.device_count())"
ASK_VLLM = "import importlib.metadata as packages; print(packages.version('vllm'))"
ASK_HEADERS = "import sysconfig; print(sysconfig.get_path('include', 'posix_prefix'))"


def python() -> Diagnosis:
    detail = f"{platform.python_version()} on {platform.system()} {platform.machine()}, at {sys.executable}"
    if sys.platform != "linux":
        return Diagnosis(
            "warn", detail, "Use Linux, which the sandbox and vLLM need. No other system is tested."
        )
    return Diagnosis("ok", detail)


def home_folder(home: Path) -> Diagnosis:
    nearest = _nearest_existing(home)
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        return Diagnosis(
            "fail", f"{nearest} is not a folder that you can write to.", "Set COPPICE_HOME to one."
        )
    if nearest != home:
        return Diagnosis("ok", f"{home} will be made by `coppice up`.")
    check_link(home)
    if home.stat().st_uid != os.geteuid():
        return Diagnosis("warn", f"{home} belongs to another user.", "Run Coppice as that user, or chown it.")
    if home.stat().st_mode & 0o077:
        keys = [each for each in (home / "secrets", home / "services.json") if each.exists()]
        if exposed := [each for each in keys if each.stat().st_mode & 0o077]:
            return Diagnosis(
                "fail", f"Other users may read the keys in {exposed[0]}.", f"chmod -R go= {exposed[0]}"
            )
        return Diagnosis("warn", f"Other users may read the runs in {home}.", _how_to_close(home))
    return Diagnosis("ok", f"{home}, closed to other users")


def _how_to_close(home: Path) -> str:
    # Root's Postgres runs as another user, and `coppice up` moves its data out of a home that it cannot enter.
    return f"chmod 700 {home}" + (", while the instance is stopped" if os.geteuid() == 0 else "")


def disk(home: Path) -> Diagnosis:
    folders = map(_nearest_existing, (home, postgres_folder(home)))
    free, folder = min((shutil.disk_usage(each).free, each) for each in folders)
    detail = f"{free / 2**30:.1f} GiB free in {folder}"
    if free >= AMPLE_FREE_BYTES:
        return Diagnosis("ok", detail)
    remedy = "Make room, or move COPPICE_HOME. A checkpoint without LoRA takes about 12 bytes a parameter."
    return Diagnosis("fail" if free < LEAST_FREE_BYTES else "warn", detail, remedy)


def torch(seconds: float) -> Diagnosis:
    try:
        version, usable = _ask(Path(sys.executable), ASK_TORCH, seconds).split()
    except CoppiceError as error:
        return Diagnosis(
            "fail", f"It does not load: {error}", "Install it again: pip install --force-reinstall torch"
        )
    if (gpus := hardware.gpus()) is None:
        return Diagnosis(
            "fail", "nvidia-smi gives no list of GPUs.", "Run it to see why. Most often: reboot."
        )
    if len(gpus) > int(usable):
        detail = f"{version} can use {usable} of the {len(gpus)} GPUs that nvidia-smi lists."
        return Diagnosis("fail", detail, "Install a CUDA build of torch that this driver supports.")
    return Diagnosis(
        "ok", f"{version}, " + (", ".join(gpu["name"] for gpu in gpus) or "no GPU: runs use the CPU")
    )


def vllm(seconds: float) -> Diagnosis:
    if (interpreter := vllm_python()) is None:
        if hardware.gpus():
            return Diagnosis(
                "warn", "Not installed, so GPUs sample with the slower torch engine.", HOW_TO_INSTALL
            )
        return Diagnosis("skip", "Not installed, and of no use without a GPU.")
    try:
        version = _ask(interpreter, ASK_VLLM, seconds)
    except CoppiceError as error:
        return Diagnosis("fail", f"{interpreter} has no vLLM: {error}", HOW_TO_INSTALL)
    if hardware.gpus():
        if not has_c_compiler(interpreter):
            return Diagnosis(
                "fail", "It needs a C compiler for its GPU kernels, and there is none.", HOW_TO_COMPILE
            )
        if not (header := Path(_ask(interpreter, ASK_HEADERS, seconds), "Python.h")).exists():
            return Diagnosis("fail", f"It needs {header} to build its GPU kernels.", HOW_TO_COMPILE)
    if version.partition("+")[0] not in SUPPORTED_VERSIONS:
        supported = " and ".join(SUPPORTED_VERSIONS)
        return Diagnosis(
            "warn", f"{version} at {interpreter}, where {supported} are supported.", HOW_TO_INSTALL
        )
    return Diagnosis("ok", f"{version} at {interpreter}")


def sandbox() -> Diagnosis:
    """Runs a program in it, as a run would."""
    notices: list[str] = []

    async def notify(notice: str) -> None:
        notices.append(notice)

    if not shutil.which("bwrap"):
        downloaded = programs_folder() / "bubblewrap-0" / "bin"
        if not downloaded.exists():
            remedy = "Only agents need it. `coppice up` downloads it, or install your system's package."
            return Diagnosis("warn", "bubblewrap is not installed.", remedy)
        os.environ["PATH"] = os.pathsep.join([os.environ.get("PATH", os.defpath), str(downloaded)])
    try:
        asyncio.run(open_sandbox(SandboxSettings(), notify))
    except CoppiceError as error:
        cause = str(error).partition("worker: ")[2].partition(" Install bubblewrap")[0] or str(error)
        remedy = (
            f"Only agents need it. Allow unprivileged user namespaces, or accept the risk with {OPT_IN}=1."
        )
        return Diagnosis("warn", f"Isolation does not work: {cause}", remedy)
    if notices:
        return Diagnosis("warn", notices[0], "Run workers as an ordinary user who may make user namespaces.")
    return Diagnosis("ok", "A program ran in isolation.")


def hub() -> Diagnosis:
    if os.environ.get("HF_HUB_OFFLINE", "").lower() in ("1", "on", "true", "yes"):
        return Diagnosis("skip", "HF_HUB_OFFLINE is set, so models come from the cache or from folders.")
    endpoint = (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")
    try:
        status = httpx.head(endpoint, timeout=HUB_SECONDS).status_code
        if status < httpx.codes.INTERNAL_SERVER_ERROR:  # A mirror need have no front page.
            return Diagnosis("ok", f"{endpoint} answers.")
        cause = f"status {status}"
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        cause = first_line(error) or type(error).__name__
    remedy = "Set HTTPS_PROXY, or HF_ENDPOINT to a mirror. Models in the cache or in folders work without."
    return Diagnosis("warn", f"{endpoint} does not answer: {cause}", remedy)


def _nearest_existing(path: Path) -> Path:
    return next(each for each in (path, *path.parents) if os.access(each, os.F_OK))


def _ask(interpreter: Path, code: str, seconds: float) -> str:
    """The last line that `code` prints. Its process is killed before the check's own deadline passes."""
    try:
        done = subprocess.run(
            [interpreter, "-c", code],
            env=os.environ | {"PYTHONSAFEPATH": "1"},
            capture_output=True,
            text=True,
            timeout=0.95 * seconds,
        )
    except subprocess.TimeoutExpired:
        raise TimeoutError from None
    except OSError as error:
        raise CoppiceError(error.strerror) from None
    last = (done.stderr if done.returncode else done.stdout).strip().rpartition("\n")[2]
    if done.returncode:
        raise CoppiceError(last or f"exit code {done.returncode}")
    return last
