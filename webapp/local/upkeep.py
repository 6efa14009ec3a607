"""What `coppice up` does every few seconds: sweep, and say so when a service goes or comes back."""

import time
from pathlib import Path

from django.db import Error as DatabaseError

from webapp.broker import broker_is_up
from webapp.database import database_state
from webapp.execution.sweeper import sweep
from webapp.jobs.timing import LEASE
from webapp.local.terminal import complain, say

SWEEP_SECONDS = LEASE.total_seconds() / 4


class Upkeep:
    def __init__(self, home: Path) -> None:
        self._logs = home / "logs"
        self._due = 0.0
        self._down: set[str] = set()

    def tick(self) -> None:
        if time.monotonic() < self._due:
            return
        self._note("broker", broker_is_up())
        self._note("database", database_state() != "down")
        if "database" not in self._down:
            try:
                sweep()
            except DatabaseError as error:
                complain(f"Looking for abandoned runs failed: {error}")
        self._due = time.monotonic() + SWEEP_SECONDS

    def _note(self, service: str, is_up: bool) -> None:
        if is_up and service in self._down:
            self._down.remove(service)
            say(f"The {service} answers again.")
        elif not is_up and service not in self._down:
            self._down.add(service)
            complain(
                f"The {service} does not answer. If `coppice up` started it, its log is in {self._logs}."
            )
