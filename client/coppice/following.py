"""Follows a run by its events, and shows its progress."""

import shutil
import sys
from collections.abc import Iterator

from coppice.connection import Connection
from coppice.records import Json
from coppice.threads import pause

AT_WORK = ("queued", "running")
POLL_SECONDS = 1.0
BAR_WIDTH = 20


def batches(
    connection: Connection, run_id: int, *, during: tuple[str, ...] = AT_WORK, **filters: str
) -> Iterator[list[Json]]:
    """First the run's whole past, so that a pause that is long over does not end the following."""
    seq, status = 0, "queued"
    while True:
        events = connection.results(f"runs/{run_id}/events/", after=seq, **filters)
        yield events
        for event in events:
            seq, status = event["seq"], event["status"] if event["type"] == "status" else status
        if status not in during:
            return
        pause(POLL_SECONDS)


class ProgressBar:
    """One line on standard error: redrawn in a terminal or a notebook, and printed anew in a log."""

    EVENTS = "status,step,eval,finding"

    def __init__(self) -> None:
        self._redraws = sys.stderr.isatty() or "ipykernel" in sys.modules
        self._step, self._total, self._phase, self._drawn = 0, 0, "", ""
        self._rewards: dict[str, float] = {}
        self._notices: set[str] = set()

    def show(self, events: list[Json]) -> None:
        for event in events:
            self._take(event)
        done = min(BAR_WIDTH, BAR_WIDTH * self._step // self._total) if self._total else 0
        parts = [f"[{'#' * done:-<{BAR_WIDTH}}] {self._step}/{self._total or '?'}"]
        parts += [f"{name} {value:.3f}" for name, value in self._rewards.items()]
        line = _printable("  ".join([*parts, self._phase]))
        if self._redraws:
            line = line[: _columns() - 1]
        if line != self._drawn:
            self._write(f"\r{line:<{len(self._drawn)}}" if self._redraws else f"{line}\n")
            self._drawn = line

    def close(self) -> None:
        if self._redraws and self._drawn:
            self._write("\n")
        self._drawn = ""

    def _take(self, event: Json) -> None:
        if event["type"] == "status":
            self._step, self._total = event["step"], event["total_steps"] or 0
            self._phase = (event["status"] in AT_WORK and event["phase"]) or event["status"]
            for notice in event["notices"]:
                self._tell(notice)
        elif event["type"] == "finding":
            self._tell(f"Finding at step {event['step']}: {event['title']}")
        elif event.get("reward_mean") is not None:
            self._rewards["reward" if event["type"] == "step" else "held-out"] = event["reward_mean"]
        if event["type"] == "step":
            self._step = event["step"]

    def _tell(self, notice: str) -> None:
        if notice not in self._notices:
            self._notices.add(notice)
            self.close()
            self._write(f"{_printable(notice)}\n")

    def _write(self, text: str) -> None:
        print(text, end="", file=sys.stderr, flush=True)


def _columns() -> int:
    return shutil.get_terminal_size((120, 24)).columns


def _printable(text: str) -> str:
    """A notice may quote a model, whose escape codes must not reach the terminal."""
    return "".join(each if each.isprintable() else " " for each in text).rstrip()
