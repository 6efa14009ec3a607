"""Notices that a job has stopped moving, although its lease is renewed. It runs in the worker, outside the job.

Some jobs wait for each other. One that `may_idle` is never taken for stalled while it has nothing to do, and the one
that it supplies not while any supplier moves. So when they all stand still, that is noticed exactly once.
"""

import contextlib
import json
import os
import socket
import time
from collections.abc import Callable

import psutil

from webapp.execution.heartbeat import DUMP_SIGNAL, Heartbeat
from webapp.execution.sessions import members_of
from webapp.jobs.models import Job
from webapp.pages.display import duration

QUIET_SECONDS = 120
"""After this long, or half its patience, the run's page says what it awaits."""
ANSWER_SECONDS = 10
MOST_NAMED = 8


class Watchdog:
    def __init__(self, job: Job, redact: Callable[[str], str]) -> None:
        self._job, self._redact, self.patience = job, redact, job.patience()
        self._heartbeats, far_end = (each.detach() for each in socket.socketpair())
        # Threads are dumped a word at a time, of which a socket holds too few.
        self._dumps, dumps = os.pipe()
        for own in (self._heartbeats, self._dumps):
            os.set_blocking(own, False)
        self.descriptors = far_end, dumps
        """For `heartbeat.start` in the subprocess."""
        self._unread, self._heartbeat = b"", Heartbeat()
        self._cause, self._threads, self._tasks, self._has_signalled = "", b"", "", False
        self._moved_at = self._heard_at = self._polled_at = self._asked_at = time.monotonic()
        self._phase, self._supplied, self._told = job.phase, 0, ""

    def close(self) -> None:
        for each in (self._heartbeats, self._dumps, *self.descriptors):
            os.close(each)
        self._tell("")

    def check(self, leader: int) -> str | None:
        """Says what a stalled job awaits, once its stacks are stored. It never blocks, so the lease is kept."""
        self._listen()
        if not self._cause and (cause := self._stall()):
            self._cause, self._asked_at = cause, time.monotonic()
            os.write(self._heartbeats, b"?")
        if not self._cause:
            return None
        self._threads += _drain(self._dumps)
        waited = time.monotonic() - self._asked_at
        if self._tasks or (self._has_signalled and waited > ANSWER_SECONDS):
            return self.conclude(leader)
        if waited > ANSWER_SECONDS / 2 and not self._has_signalled:
            os.kill(leader, DUMP_SIGNAL)
            self._has_signalled = True
        return None

    def conclude(self, leader: int) -> str:
        """Stores what it has of a stall, if there was one. The job may have ended before it gave all."""
        if self._cause:
            self._store_stacks(leader)
        return self._cause

    def _stall(self) -> str | None:
        if not self.patience:
            return None
        now = time.monotonic()
        self._job.refresh_from_db(fields=["phase"])
        if self._job.phase != self._phase:
            self._phase, self._moved_at = self._job.phase, now
        patience = self.patience
        if now - self._polled_at < min(patience, QUIET_SECONDS) and not self._heartbeat.awaited:
            if self._job.may_idle:
                self._moved_at = max(self._moved_at, self._polled_at)
            elif (supplied := self._job.progress_of_suppliers()) is not None:
                if supplied != self._supplied:
                    self._supplied, self._moved_at = supplied, now
                patience *= 2  # A supplier that is stuck is replaced first, which costs less.
        quiet = now - self._moved_at
        self._tell(self._awaited() if quiet > min(patience / 2, QUIET_SECONDS) else "")
        if quiet <= patience:
            return None
        return f"Nothing moved for {duration(patience)}. {self._awaited()} Its stacks are among its logs."

    def _store_stacks(self, leader: int) -> None:
        self._threads += _drain(self._dumps)
        sections = {
            "Threads": self._threads.decode(errors="replace") or "The process did not answer.",
            "Asyncio tasks": self._tasks or "The interpreter did not answer.",
            "Processes": "\n".join(_describe(each) for each in members_of(leader)),
        }
        text = "\n\n".join(
            [self._cause, *(f"== {title} ==\n{body.strip()}" for title, body in sections.items())]
        )
        with contextlib.suppress(OSError):  # A full disk must not save it from its restart.
            self._job.stacks_path(self._job.attempt).write_text(self._redact(text) + "\n", errors="replace")

    def _listen(self) -> None:
        *lines, self._unread = (self._unread + _drain(self._heartbeats)).split(b"\n")
        now, before = time.monotonic(), self._heartbeat
        for line in lines:
            self._heartbeat, self._heard_at = Heartbeat(**json.loads(line)), now
            if self._heartbeat.tasks is not None:
                self._tasks = self._heartbeat.tasks or "It has none."
        if self._heartbeat.polls != before.polls:
            self._polled_at = now
        if self._heartbeat.moves != before.moves:
            self._moved_at = now
            self._job.note_progress()

    def _awaited(self) -> str:
        named = [what + f" ({count} times)" * (count > 1) for what, count in self._heartbeat.awaited.items()]
        named[MOST_NAMED:] = [f"{len(named) - MOST_NAMED} more"] * (len(named) > MOST_NAMED)
        text = f"Its phase is '{self._phase}'" + (f", and it awaits {', '.join(named)}." if named else ".")
        if time.monotonic() - self._heard_at > min(ANSWER_SECONDS, (self.patience or 0) / 2):
            text += " Its process does not answer: it is frozen, or native code holds the interpreter's lock."
        return self._redact(text)

    def _tell(self, text: str) -> None:
        if text != self._told:
            with contextlib.suppress(OSError):
                path, self._told = self._job.standstill_path, text
                path.write_text(text, errors="replace") if text else path.unlink()


def _drain(descriptor: int) -> bytes:
    pieces = []
    with contextlib.suppress(BlockingIOError):
        while piece := os.read(descriptor, 2**16):
            pieces.append(piece)
    return b"".join(pieces)


def _describe(process: psutil.Process) -> str:
    try:
        return (
            f"{process.pid} {process.name()}: {process.status()}, {process.memory_info().rss / 1e6:,.0f} MB"
        )
    except psutil.Error:
        return f"{process.pid}: gone"
