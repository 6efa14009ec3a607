"""A job's processes. They share a session, but for the learner's ranks, which torch starts in sessions of their own."""

import contextlib
import os

import psutil


def members_of(leader: int) -> list[psutil.Process]:
    """The leader comes last."""
    members = []
    with contextlib.suppress(psutil.Error, OSError):
        for child in psutil.Process(leader).children():
            with contextlib.suppress(OSError):  # One that has just ended must not hide the others.
                if os.getsid(child.pid) != leader:
                    members.append(child)
    for pid in sorted(psutil.pids(), key=lambda pid: pid == leader):
        with contextlib.suppress(OSError, psutil.Error):
            if pid and os.getsid(pid) == leader:
                members.append(psutil.Process(pid))
    return members


def kill_session(leader: int) -> None:
    for member in members_of(leader):
        with contextlib.suppress(psutil.Error):
            member.kill()
