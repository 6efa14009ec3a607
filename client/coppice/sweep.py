"""A sweep: runs over a grid of settings and seeds."""

import math
import sys
import time
from collections.abc import Iterator

from coppice.connection import Connection
from coppice.errors import RunFailed
from coppice.following import AT_WORK
from coppice.records import Json, Record
from coppice.run import Run
from coppice.threads import pause

POLL_SECONDS = 2.0


class SweepRecord(Record):
    """A sweep as it was when last read."""

    def __init__(self, connection: Connection, record: Json) -> None:
        super().__init__(record)
        self._connection = connection

    @property
    def statuses(self) -> dict[str, int]:
        """How many of its runs have each status."""
        return dict(self.record["statuses"])

    @property
    def url(self) -> str:
        """Its page."""
        return f"{self._connection.url}/runs/sweeps/{self.id}/"


class Sweep(SweepRecord):
    """`statuses` and `record` are as of the last `refresh`, or of the last call that waited or changed it."""

    def refresh(self) -> None:
        self.record = self._connection.record("sweep", self.id)

    def runs(self) -> list[Run]:
        """In the order in which they were launched."""
        found = self._connection.results("runs/", sweep=self.id)
        return [Run(self._connection, record) for record in sorted(found, key=lambda each: each["id"])]

    def wait(self, *, progress: bool = True, timeout: float = math.inf) -> None:
        """Until none of its runs is queued or running. Then raises `RunFailed` if any has failed."""
        for line in changes(self, timeout):
            if progress:
                print(line, file=sys.stderr, flush=True)
        if failed := [each["id"] for each in self.record["runs"] if each["status"] == "failed"]:
            error = self._connection.record("run", failed[0])["error"]
            raise RunFailed(f"{len(failed)} of the runs of sweep {self.id} failed. Run {failed[0]}: {error}")

    def results(self) -> list[Json]:
        """For each variant: its `settings`, and the `mean`, `std` and `count` of its rewards over its seeds."""
        return list(self._connection.request("GET", f"sweeps/{self.id}/results/")["variants"])

    def curves(self, metric: str = "held_out") -> list[Json]:
        """For each variant: `steps`, and at each the metric's `mean`, `std` and `count` over its seeds."""
        query = {"metric": metric}
        return list(self._connection.request("GET", f"sweeps/{self.id}/curves/", params=query)["variants"])

    def edit(self, *, name: str) -> None:
        """Renames it. Its runs keep their names."""
        self.record = self._connection.request(
            "PATCH", f"sweeps/{self.id}/", json={"name": name}, repeatable=True
        )

    def stop(self) -> None:
        """Stops every run that has not ended. Those that are running save a checkpoint first: `wait` for that."""
        self.record = self._connection.request("POST", f"sweeps/{self.id}/stop/", repeatable=True)


def changes(sweep: Sweep, seconds: float = math.inf) -> Iterator[str]:
    """Its runs' statuses as a line whenever they change, until none is at work."""
    deadline, shown = time.monotonic() + seconds, None
    while True:
        Sweep.refresh(sweep)
        if sweep.statuses != shown:
            shown = sweep.statuses
            yield ", ".join(f"{count} {status}" for status, count in shown.items())
        if sweep.statuses.keys().isdisjoint(AT_WORK):
            return
        if time.monotonic() > deadline:
            raise TimeoutError(f"Sweep {sweep.id} goes on after {seconds:g} s: see {sweep.url}")
        pause(POLL_SECONDS)
