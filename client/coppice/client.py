"""The client of one instance."""

import json
import os
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, Literal, Self, Unpack

from coppice import housekeeping, launching, tables
from coppice.discovery import connect
from coppice.environments import Definition, define
from coppice.errors import CoppiceError
from coppice.housekeeping import Kind, Labels, Some
from coppice.records import Dataset, Environment, Json
from coppice.run import Run
from coppice.sweep import Sweep
from coppice.users import set_active

AnyEnvironment = int | Environment | Mapping[str, Any]


class BaseClient:
    def __init__(
        self,
        url: str | None = None,
        token: str | None = None,
        *,
        project: int | None = None,
        patience: float = 300,
    ) -> None:
        self._connection = connect(url, token, patience=patience)
        self.url, self.project = self._connection.url, project

    def close(self) -> None:
        self._connection.close()


class Client(BaseClient):
    """Talks to `url` or `COPPICE_URL` with `token` or `COPPICE_TOKEN`, or else to this machine's instance.

    What it creates goes into `project`. It outlasts an outage of the server of `patience` seconds.
    Threads may share it.
    """

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def upload(
        self, data: Any, name: str | None = None, *, images: str | os.PathLike[str] | None = None
    ) -> Dataset:
        """Stores a dataset: a path, dicts, a pandas, polars or Arrow table, or a `datasets.Dataset`.

        A path may be a folder or a zip archive of a table and its images. Otherwise `images` is a folder or a zip
        archive of the image files that the rows name. The same data is stored once, unless it gets a new `name`.
        """
        with tempfile.TemporaryDirectory() as scratch:
            path = tables.as_file(data, "data", Path(scratch))
            beside = images is not None and Path(images).expanduser()
            title = name or (path.resolve().name if path.is_dir() else path.stem)
            return Dataset(tables.upload(self._connection, path, title, self.project, beside, reuse=not name))

    def create_environment(self, name: str, **settings: Any) -> Environment:
        """Takes an environment's settings, and uploads what they refer to.

        `dataset` and `eval_dataset` are ids, `Dataset`s, or what `upload` takes. `rewards` and `tools` may be
        functions, whose source is sent. `files` are paths of files and folders.
        """
        with tempfile.TemporaryDirectory() as scratch:
            return Environment(define(settings, name, Path(scratch)).create(self._connection, self.project))

    def launch(
        self,
        environment: AnyEnvironment | None = None,
        config: Mapping[str, Any] | None = None,
        *,
        name: str | None = None,
        environments: Sequence[Mapping[str, Any]] = (),
        kind: Literal["training", "evaluation"] = "training",
        checkpoint: int | None = None,
        priority: int = 0,
        key: str | None = None,
    ) -> Run:
        """Queues a run. `environment` is an id, an `Environment`, or a dict of what `create_environment` takes.

        To mix several, give `environments`: dicts of `environment` and `weight`.
        With the same `key`, settings, code and data, a second call gives the first one's run.
        """
        body = {"name": name, "kind": kind, "checkpoint": checkpoint, "priority": priority}
        return Run(
            self._connection, _launched(self, environment, environments, {"config": config or {}}, body, key)
        )

    def launch_sweep(
        self,
        environment: AnyEnvironment | None = None,
        config: Mapping[str, Any] | None = None,
        *,
        grid: Mapping[str, Iterable[Any]],
        name: str | None = None,
        environments: Sequence[Mapping[str, Any]] = (),
        kind: Literal["training", "evaluation"] = "training",
        checkpoint: int | None = None,
        priority: int = 0,
        key: str | None = None,
    ) -> Sweep:
        """As `launch`, once for each combination of `grid`, such as `{"steps": [20, 40], "seed": range(3)}`."""
        settings = {"config": config or {}, "grid": launching.listed(grid)}
        body = {"name": name, "kind": kind, "checkpoint": checkpoint, "priority": priority}
        return Sweep(self._connection, _launched(self, environment, environments, settings, body, key))

    def sweep(self, id: int) -> Sweep:
        return Sweep(self._connection, self._connection.record("sweep", id))

    def run(self, id: int) -> Run:
        return Run(self._connection, self._connection.record("run", id))

    def runs(self, *, limit: int | None = None, **filters: Any) -> list[Run]:
        """Newest first. Takes the filters of `GET runs/`, and raises `CoppiceError` for any other."""
        found = islice(self._connection.each("runs/", **filters), limit)
        return [Run(self._connection, record) for record in found]

    def edit(self, kind: Kind, records: Some, **labels: Unpack[Labels]) -> None:
        """Sets `name`, `tags`, `add_tags`, `remove_tags`, `notes` or `archived`, on one record or id or on several."""
        housekeeping.edit(self._connection, kind, records, labels)

    def delete(
        self, kind: Kind, records: Some, *, dry_run: bool = False, with_dependants: bool = False
    ) -> Json:
        """Deletes all of them for good, or none, and says what went. `dry_run` says what would, and any `obstacles`.

        `with_dependants` also deletes the runs and environments that depend on them.
        """
        ids: dict[str, list[int]] = {kind: housekeeping.ids_of(kind, records)}
        return housekeeping.delete(self._connection, ids, dry_run=dry_run, with_dependants=with_dependants)

    def storage(self) -> Json:
        """What takes the space, in bytes: in the client's `project`, or else in all of yours."""
        query = {} if self.project is None else {"project": self.project}
        return dict(self._connection.request("GET", "storage/", params=query))

    def free_space(
        self,
        runs: Some,
        *,
        optimizer_state: bool = False,
        old_checkpoints: bool = False,
        exports: bool = False,
        dry_run: bool = False,
    ) -> Json:
        """Deletes those parts of runs that have ended. Without its optimizer state, a run cannot be resumed."""
        choices = {"optimizer_state": optimizer_state, "old_checkpoints": old_checkpoints, "exports": exports}
        return housekeeping.free_space(self._connection, runs, **choices, dry_run=dry_run)

    def deactivate_user(self, username: str) -> Json:
        """Stops their sessions, tokens, websockets and webhooks. For administrators."""
        return set_active(self._connection, username, False)

    def reactivate_user(self, username: str) -> Json:
        """Their roles, password and tokens work again. Their webhooks stay off."""
        return set_active(self._connection, username, True)

    def request(self, method: str, path: str, **options: Any) -> Any:
        """The JSON that any route under `/api/v1/` answers. Takes httpx's `params`, `json` and the like."""
        return self._connection.request(method, path, **options)

    def results(self, path: str, **filters: Any) -> list[Json]:
        """Every page of any list under `/api/v1/`."""
        return self._connection.results(path, **filters)


def _launched(
    client: BaseClient,
    environment: AnyEnvironment | None,
    environments: Sequence[Mapping[str, Any]],
    settings: Json,
    body: Json,
    key: str | None,
) -> Json:
    """The record of the run, or of the sweep."""
    launching.check_key(key)
    if (environment is None) == (not environments):
        raise CoppiceError("Give either environment or environments.")
    if any("environment" not in each or set(each) - {"environment", "weight"} for each in environments):
        raise CoppiceError("environments: Each is a dict of `environment` and, optionally, `weight`.")
    entries = environments or [{"environment": environment}]
    name = body["name"] or _default_name(entries[0]["environment"], settings["config"])
    body = (
        body
        | {"name": name, "project": client.project}
        | json.loads(json.dumps(settings, default=tables.json_value))
    )
    with tempfile.TemporaryDirectory() as scratch:
        names = [f"{name[:190]} {at + 1}" if environments else name for at in range(len(entries))]
        mix = [
            (_resolved(each["environment"], default, Path(scratch)), each.get("weight", 1.0))
            for each, default in zip(entries, names, strict=True)
        ]
        return launching.launch(client._connection, body, mix, key=key)[0]


def _resolved(environment: Any, default_name: str, scratch: Path) -> Definition | int:
    if isinstance(environment, Mapping):
        return define(environment, default_name, scratch)
    if isinstance(environment, Environment):
        return environment.id
    if type(environment) is not int:
        raise CoppiceError("environment: Give an id, an Environment or a dict of settings.")
    return environment


def _default_name(environment: Any, config: Mapping[str, Any]) -> str:
    named = (
        environment.get("name") if isinstance(environment, Mapping) else getattr(environment, "name", None)
    )
    return str(named or Path(os.fspath(config.get("model", ""))).name or "Run")[: tables.MAX_NAME_LENGTH]
