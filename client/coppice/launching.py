"""Uploads what a run needs and launches it, at most once."""

import hashlib
import json
import re
import uuid
from collections.abc import Iterable, Mapping, Sequence
from contextlib import nullcontext
from itertools import islice
from pathlib import Path
from typing import Any

from coppice import files
from coppice.connection import Connection
from coppice.environments import Definition, Uploading
from coppice.errors import CoppiceError
from coppice.records import Json

MAX_VALUES = 10_000
"""Of one setting in a grid: far more than the server takes, so that an endless one is refused too."""
Mix = Sequence[tuple[Definition | int, float]]
"""Environments, each with its weight."""


def check_key(key: str | None, option: str = "key") -> None:
    if key is not None and not re.fullmatch(r"[!-~]([ -~]{0,253}[!-~])?", key):
        raise CoppiceError(
            f"{option} takes from 1 to 255 printable ASCII characters, with no space at either end."
        )


def listed(grid: Mapping[str, Any]) -> Json:
    """A range or an array as a list. Text and mappings stay, for the server to refuse."""
    kept = (str, bytes, Mapping)
    return {
        name: list(islice(values, MAX_VALUES))
        if isinstance(values, Iterable) and not isinstance(values, kept)
        else values
        for name, values in grid.items()
    }


def launch(
    connection: Connection,
    body: Json,
    mix: Mix,
    *,
    key: str | None,
    option: str = "key",
    uploading: Uploading = nullcontext,
) -> tuple[Json, bool]:
    """The run, or with a `grid` the sweep, and whether it is new. `body` lacks only the environments."""
    route = "sweeps/" if "grid" in body else "runs/"
    headers = {"Idempotency-Key": key or str(uuid.uuid4())}
    if key:
        headers["Idempotency-Fingerprint"] = fingerprint = _fingerprint(body, mix)
        if used := connection.results("launch-keys/", key=key):
            if used[0]["fingerprint"] != fingerprint:
                raise CoppiceError(
                    f"The key '{key}' launched run {used[0]['run']} with other settings, code or data. "
                    f"Give a new {option} to launch this one."
                )
            if "grid" in body:
                return connection.results(route, run=used[0]["run"])[0], False
            return connection.record("run", used[0]["run"]), False

    def id_of(each: Definition | int) -> int:
        return each if isinstance(each, int) else each.create(connection, body["project"], uploading)["id"]

    entries = [{"environment": id_of(each), "weight": weight} for each, weight in mix]
    chosen = {"environments": entries} if len(mix) > 1 else {"environment": entries[0]["environment"]}
    return connection.request("POST", route, json=body | chosen, headers=headers, repeatable=True), True


def _fingerprint(body: Json, mix: Mix) -> str:
    """Stands for the launch and all that it refers to. Its request cannot, since each upload gets a new id."""

    def described(environment: Definition | int) -> Any:
        if isinstance(environment, int):
            return environment
        # The server keeps the fingerprint unsealed, so secrets' values stay out of it.
        return [environment.name, environment.digests(), environment.spec, sorted(environment.secrets)]

    whole = [body, [(described(each), weight) for each, weight in mix]]
    return hashlib.sha256(json.dumps(whole, sort_keys=True, default=_files).encode()).hexdigest()


def _files(path: Any) -> list[str]:
    if not isinstance(path, Path):
        raise CoppiceError(f"environment: JSON cannot hold a value of type {type(path).__name__}.")
    try:
        return [path.name, files.digest(path.expanduser())]
    except files.FilesError as error:
        raise CoppiceError(f"files: {error}") from None
