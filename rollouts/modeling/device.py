"""The one thread that computes on a device."""

import asyncio
import functools
import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import ParamSpec, TypeVar

import torch

from rollouts.errors import CoppiceError
from rollouts.runtime.progress import awaiting

P = ParamSpec("P")
R = TypeVar("R")

# Sampling and training take turns here. Two busy torch thread pools on the same cores are many times
# slower than one, and taking turns means that neither ever sees the other's work half done.
_thread = ThreadPoolExecutor(1, thread_name_prefix="device")
_ALL_CORES = torch.get_num_threads()
_sharing = {"jobs": 1, "processes": 1, "spared": 0}


def share_cores(jobs: int) -> None:
    """From its next turn on, the device thread takes only its part of the cores that `jobs` compete for."""
    _take_cores(jobs=jobs)


def divide_cores(processes: int) -> None:
    """Likewise, for the processes that this job has on this machine."""
    _take_cores(processes=processes)


@contextmanager
def sparing_a_core() -> Iterator[None]:
    """For another busy thread. If that took turns with one of torch's, all the others would wait at each barrier."""
    _take_cores(spared=1)
    try:
        yield
    finally:
        _take_cores(spared=0)


def _take_cores(**sharing: int) -> None:
    def take() -> None:
        part = _ALL_CORES // (_sharing["jobs"] * _sharing["processes"])
        torch.set_num_threads(max(1, part - _sharing["spared"]))

    _sharing.update(sharing)
    _thread.submit(take)


async def on_device(function: Callable[P, R], *args: P.args, **kwargs: P.kwargs) -> R:
    with awaiting("a computation on the device"):
        return await asyncio.get_running_loop().run_in_executor(
            _thread, functools.partial(function, *args, **kwargs)
        )


def prefers_bfloat16(device: torch.device) -> bool:
    """What `auto` means for a precision. GPUs before Ampere only emulate it."""
    return device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)


def device_kind(setting: str) -> str:
    """`cpu` or `cuda`, for a run's `device`. Never Apple's GPU, which lacks float64."""
    if setting == "cuda" and not torch.cuda.is_available():
        raise CoppiceError("device: cuda needs a CUDA device, and this worker has none.")
    if (
        setting == "auto"
        and os.environ.get("CUDA_VISIBLE_DEVICES", "-1") not in ("", "-1")
        and not torch.cuda.is_available()
    ):
        raise CoppiceError(
            f"The job was given a GPU, but torch {torch.__version__} cannot use it. Install a CUDA build that suits "
            "the worker's driver, or set device: cpu."
        )
    return "cuda" if setting != "cpu" and torch.cuda.is_available() else "cpu"
