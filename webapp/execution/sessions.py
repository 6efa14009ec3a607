"""A job's processes. Most share its session. Those that start their own, as ranks and daemons do, inherit its mark."""

import contextlib
import os
import socket

import psutil

from rollouts.sandbox.program import JOB_MARK


def mark_descendants() -> None:
    os.environ[JOB_MARK] = _mark_of(os.getpid())


def members_of(leader: int) -> list[psutil.Process]:
    """The leader comes last."""
    members, mark = [], _mark_of(leader)
    for pid in sorted(filter(None, psutil.pids()), key=lambda pid: pid == leader):
        with contextlib.suppress(OSError, psutil.Error):
            if os.getsid(pid) == leader or psutil.Process(pid).environ().get(JOB_MARK) == mark:
                members.append(psutil.Process(pid))
    return members


def kill_session(leader: int) -> None:
    for member in members_of(leader):
        with contextlib.suppress(psutil.Error):
            member.kill()


def _mark_of(leader: int) -> str:
    """A host can see its containers' processes, whose ids repeat its own."""
    return f"{leader}@{socket.gethostname()}"
