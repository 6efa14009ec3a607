"""An environment as Python gives it, and as the server takes it."""

import inspect
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from coppice import files
from coppice.connection import Connection
from coppice.errors import CoppiceError
from coppice.records import Dataset, Json
from coppice.references import Places
from coppice.source import source_of
from coppice.tables import MAX_NAME_LENGTH, as_file, digest, upload

Uploading = Callable[[Path], AbstractContextManager[Any]]
"""Surrounds the upload of a dataset, to show it."""


@dataclass(frozen=True)
class Definition:
    """An environment of which nothing is uploaded yet."""

    name: str
    datasets: dict[str, Path | int]
    spec: Json
    secrets: dict[str, str | None] = field(repr=False)

    @property
    def shows_images(self) -> bool:
        """If so, the images that a table names beside itself go with it."""
        return isinstance(prompt := self.spec.get("prompt"), Mapping) and bool(prompt.get("images"))

    def digests(self) -> dict[str, str | int]:
        """Stands for its datasets."""
        sources = self.datasets.items()
        return {
            key: each if isinstance(each, int) else digest(each, self.shows_images) for key, each in sources
        }

    def create(self, connection: Connection, project: int | None, uploading: Uploading = nullcontext) -> Json:
        body = {"name": self.name, "project": project, "secrets": self.secrets}
        stored = {key: source for key, source in self.datasets.items() if isinstance(source, int)}
        try:
            body |= files.uploaded(self.spec | stored, project, connection.request)
        except files.FilesError as error:
            raise CoppiceError(str(error)) from None
        for key, source in self.datasets.items():
            if isinstance(source, Path):
                name = f"{self.name}: {source.name}"[:MAX_NAME_LENGTH]
                with uploading(source):
                    body[key] = upload(connection, source, name, project, self.shows_images, reuse=True)["id"]
        return dict(connection.request("POST", "environments/", json=body))


def define(settings: Mapping[str, Any], default_name: str, scratch: Path) -> Definition:
    spec = {key: value for key, value in settings.items() if value is not None}
    name, secrets = spec.pop("name", default_name), dict(spec.pop("secrets", {}))
    data = {key: spec.pop(key) for key in ("dataset", "eval_dataset") if key in spec}
    if isinstance(spec.get("prompt"), str):
        spec["prompt"] = {"user": spec["prompt"]}
    if isinstance(spec.get("provider"), str):
        spec["provider"] = {"kind": spec["provider"]}
    spec = _with_paths(spec, "provider", "verify")
    places = _places(spec)
    if "tools" in spec:
        spec["provider"] = _tools(_listed(spec.pop("tools")), spec.get("provider", {}), places)
    if "rewards" in spec:
        rewards = enumerate(_listed(spec["rewards"]))
        spec["rewards"] = [_reward(each, f"rewards.{index}", places) for index, each in rewards]
    return Definition(name, {key: _dataset(each, key, scratch) for key, each in data.items()}, spec, secrets)


def _places(spec: Json) -> Places | None:
    try:
        return files.places_of(spec.get("files")) if spec.get("files") or spec.get("files_archive") else None
    except files.FilesError as error:
        raise CoppiceError(f"files: {error}") from None


def _listed(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [given]


def _with_paths(settings: Mapping[str, Any], *inner: str) -> Json:
    """Paths in `files` become `Path`s, so that a launch's fingerprint covers what they hold."""
    changed = dict(settings)
    if isinstance(given := changed.get("files"), str):
        changed["files"] = Path(given)
    elif isinstance(given, list | tuple):
        changed["files"] = list(map(Path, given))
    if inner and isinstance(changed.get(inner[0]), Mapping):
        changed[inner[0]] = _with_paths(changed[inner[0]], *inner[1:])
    return changed


def _dataset(given: Any, key: str, scratch: Path) -> Path | int:
    if isinstance(given, Dataset):
        return given.id
    return given if type(given) is int else as_file(given, key, scratch)


def _reward(given: Any, place: str, places: Places | None) -> Any:
    settings = {"function": given} if callable(given) else given
    if not isinstance(settings, Mapping) or not callable(function := settings.get("function")):
        return settings
    code, name = source_of([function], place, places), function.__name__
    return {"kind": "python", "name": name, **settings, "function": name, "code": code}


def _tools(tools: list[Any], provider: Mapping[str, Any], places: Places | None) -> Json:
    if provider.get("kind", "tools") != "tools" or "code" in provider:
        raise CoppiceError("tools: They are the code of the provider `tools`, so give no other kind or code.")
    settings = {**provider, "kind": "tools", "code": source_of(tools, "tools", places)}
    if any(map(inspect.isclass, tools)):
        if len(tools) > 1:
            raise CoppiceError("tools: Give functions, or one class whose methods are the tools.")
        return {**settings, "class_name": tools[0].__name__}
    if private := [tool.__name__ for tool in tools if tool.__name__.startswith("_")]:
        raise CoppiceError(f"tools: A tool's name cannot begin with an underscore, as {private[0]} does.")
    return settings
