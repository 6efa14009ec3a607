"""Finds the processes that an owner left behind when it was killed, by a mark in their environment."""

import contextlib
from pathlib import Path

import psutil

from rollouts.runtime.processes import stop_tree

MARK = "COPPICE_STARTED_BY"


def mark_of(lock: Path) -> dict[str, str]:
    """Variables for the processes that the holder of `lock` starts."""
    # Without the second, a process that changes its title writes over its environment.
    return {MARK: str(lock.resolve()), "SPT_NOENV": "1"}


def end_orphans(lock: Path, grace_seconds: float) -> None:
    """Call this only with `lock` held, and before starting anything."""
    own, mark = psutil.Process(), mark_of(lock)[MARK]
    spared = {own, *own.parents()}
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if process not in spared and process.environ().get(MARK) == mark:
                stop_tree(process, grace_seconds)
