"""A job's processes. They share a session, but for the learner's ranks, which torch starts in sessions of their own."""

import contextlib
import os

import psutil

RANK = "trainer.learner.rank_main"
"""Its first argument is the job's process."""


def members_of(leader: int) -> list[psutil.Process]:
    """The leader comes last."""
    members = []
    for pid in sorted(psutil.pids(), key=lambda pid: pid == leader):
        with contextlib.suppress(OSError, psutil.Error):
            session = os.getsid(pid) if pid else None
            if session == leader or (
                session == pid and psutil.Process(pid).cmdline()[3:5] == [RANK, str(leader)]
            ):
                members.append(psutil.Process(pid))
    return members


def kill_session(leader: int) -> None:
    for member in members_of(leader):
        with contextlib.suppress(psutil.Error):
            member.kill()
