"""A run: following it, reading its results, changing its status, and playing its episodes."""

import json
import math
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent import futures
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, Literal, Unpack

from coppice import exports, following, housekeeping, playing
from coppice.claims import Claims, Episodes
from coppice.connection import Connection
from coppice.errors import CoppiceError, RunFailed
from coppice.following import ProgressBar
from coppice.records import Json, Record
from coppice.threads import pause, start

WIND_DOWN_SECONDS = 3700
"""Longer than a worker gives a run to save, and than a dead worker's lease then takes to lapse."""
LAST_LINE_SECONDS = 3


class RunRecord(Record):
    """A run as it was when last read."""

    def __init__(self, connection: Connection, record: Json) -> None:
        super().__init__(record)
        self._connection = connection

    @property
    def status(self) -> str:
        return str(self.record["status"])

    @property
    def url(self) -> str:
        """Its page."""
        return f"{self._connection.url}/runs/{self.id}/"

    def episodes(self, *, concurrency: int = 1, renew: bool = True) -> Episodes:
        """The episodes of an `external` environment until the run ends, for `for` or `async for`.

        One that the loop's body leaves unfinished is given back. With a higher `concurrency` the body hands
        each to a task or a thread instead, and the loop waits while so many are unfinished.
        """
        playing.check_concurrency(concurrency)
        return Episodes(lambda: self._claims(renew), concurrency)

    def _claims(self, renew: bool) -> Claims:
        return Claims(self._connection, self.id, renew=renew, at_end=self._read_outcome)

    def _read_outcome(self) -> None:
        self.record = self._connection.record("run", self.id)
        if self.status == "failed":
            raise RunFailed(f"Run {self.id} failed: {self.record['error']}")

    def _follow(self, shown: bool, seconds: float, during: tuple[str, ...]) -> None:
        deadline = time.monotonic() + seconds
        batches = following.batches(self._connection, self.id, during=during, type=ProgressBar.EVENTS)
        with closing(ProgressBar()) as bar:
            for number, events in enumerate(batches):
                if shown:
                    bar.show(events)
                if number and time.monotonic() > deadline and not _ends(events, during):
                    raise TimeoutError(f"Run {self.id} goes on after {seconds:g} s: see {self.url}")

    @contextmanager
    def _progress_beside(self, shown: bool) -> Iterator[Callable[[], object]]:
        """Gives a function that waits for the bar to show the run's end."""
        done, during = threading.Event(), (*following.AT_WORK, "paused")
        bars = [start(lambda: self._follow(True, math.inf, during), done)] if shown else []
        try:
            yield lambda: futures.wait(bars, LAST_LINE_SECONDS)
        finally:
            done.set()


class Run(RunRecord):
    """`status` and `record` are as of the last `refresh`, or of the last call that waited or changed it."""

    def refresh(self) -> None:
        self.record = self._connection.record("run", self.id)

    def wait(self, *, progress: bool = True, timeout: float = math.inf) -> None:
        """Follows it until it ends or is paused. Raises `RunFailed` if it fails. Ctrl-C leaves it running."""
        self._follow(progress, timeout, following.AT_WORK)
        self._read_outcome()

    def play(
        self, agent: playing.Agent, *, concurrency: int = 8, renew: bool = True, progress: bool = True
    ) -> None:
        """Calls `agent(episode)` for every episode until the run ends, on threads or, if it is async, as tasks.

        It returns the reward, or finishes the episode itself. An exception is reported as an error and never
        as a reward, and is raised here if episodes do nothing but fail.
        """
        playing.check_concurrency(concurrency)
        with self._progress_beside(progress) as last_line:
            playing.play(self._claims(renew), agent, concurrency)
            last_line()

    def metrics(self) -> list[Json]:
        """One record for each step."""
        return self._connection.results(f"runs/{self.id}/metrics/")

    def evals(self) -> list[Json]:
        """One record for each evaluation on held-out tasks. Step 0 is the untrained model."""
        return self._connection.results(f"runs/{self.id}/evals/")

    def checkpoints(self) -> list[Json]:
        return self._connection.results(f"runs/{self.id}/checkpoints/")

    def rollouts(self, *, limit: int | None = None, **filters: Any) -> list[Json]:
        """With their conversations, oldest first. Takes the filters of a search, such as `step`."""
        query = {**filters, "format": "jsonl"}
        with self._connection.download(f"runs/{self.id}/rollouts/export/", query) as response:
            return [json.loads(line) for line in islice(_lines(response.iter_bytes()), limit)]

    def pause(self, *, wait: bool = True) -> None:
        """It saves a checkpoint and frees its devices, which `wait` waits for."""
        self.record = change_status(self._connection, self.id, "pause", wait=wait)

    def stop(self, *, wait: bool = True) -> None:
        """It saves a checkpoint and ends, which `wait` waits for."""
        self.record = change_status(self._connection, self.id, "stop", wait=wait)

    def resume(
        self, config: Mapping[str, Any] | None = None, revisions: Sequence[int | None] | None = None
    ) -> None:
        """Goes on from its checkpoint, with `config` merged in. More `steps` extend a run that has ended.

        `revisions` has one for each of its environments: a number, or None for the newest.
        """
        changes = {"config": dict(config or {}), "revisions": list(revisions or ())}
        body = {name: value for name, value in changes.items() if value} or None
        self.record = change_status(self._connection, self.id, "resume", wait=False, body=body)

    def edit(self, **labels: Unpack[housekeeping.Labels]) -> None:
        """Sets its `name`, `tags`, `add_tags`, `remove_tags`, `notes` or `archived`."""
        housekeeping.edit(self._connection, "run", self.id, labels)
        self.record = self._connection.record("run", self.id)

    def delete(self, *, dry_run: bool = False, with_dependants: bool = False) -> Json:
        """As `Client.delete`. Its rollouts, checkpoints and exports go with it."""
        ids = {"run": [self.id]}
        return housekeeping.delete(self._connection, ids, dry_run=dry_run, with_dependants=with_dependants)

    def export(
        self,
        folder: str | os.PathLike[str] | None = None,
        *,
        step: int | None = None,
        best: bool = False,
        format: Literal["merged", "adapter"] = "merged",
        dtype: Literal["float32", "bfloat16", "float16"] = "float32",
        push: str | None = None,
        public: bool = False,
        timeout: float = 3600,
    ) -> Json:
        """Downloads the last checkpoint as a new `folder`, or has it pushed to the hub repository `push`.

        `step` or `best` (by held-out reward) chooses another. Returns the export's record.
        """
        if folder is None and not push:
            raise CoppiceError("Give a folder to download to, or a repository to push to.")
        path = None if folder is None else exports.unused_folder(Path(folder).expanduser().resolve())
        wanted: Json = {"format": format, "dtype": dtype}
        if push:
            wanted |= {"hub_repository": push, "hub_visibility": "public" if public else "private"}

        def fetch(export: Json) -> None:
            if path:
                download = self._connection.download(f"exports/{export['id']}/download/", {})
                with exports.saving(path, unpack=True) as file, download as response:
                    file.writelines(response.iter_bytes())

        checkpoint = exports.chosen_checkpoint(self._connection, self.id, step, best)
        return exports.export(self._connection, checkpoint["id"], wanted, fetch, seconds=timeout)


def change_status(
    connection: Connection, run_id: int, action: str, *, wait: bool, body: Json | None = None
) -> Json:
    run = dict(connection.request("POST", f"runs/{run_id}/{action}/", json=body))
    deadline = time.monotonic() + WIND_DOWN_SECONDS
    while wait and run["requested"]:
        if time.monotonic() > deadline:
            raise CoppiceError(f"Run {run_id} is still winding down after {WIND_DOWN_SECONDS} s.")
        pause(following.POLL_SECONDS)
        run = connection.record("run", run_id)
    return run


def _ends(events: list[Json], during: tuple[str, ...]) -> bool:
    return any(event["type"] == "status" and event["status"] not in during for event in events)


def _lines(chunks: Iterator[bytes]) -> Iterator[bytes]:
    """Split at newlines alone: httpx would also split a model's text at U+2028."""
    rest = b""
    for chunk in chunks:
        *whole, rest = (rest + chunk).split(b"\n")
        yield from whole
    if rest:
        yield rest
