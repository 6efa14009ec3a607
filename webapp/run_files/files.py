"""A run file's `files`: a few texts are read in, and a project is left as paths for the client to upload."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from rollouts.errors import InvalidInput
from rollouts.sandbox.archives import check_names
from rollouts.sandbox.codebase import MANIFESTS, MAX_FILES_CHARS, MAX_TEXTS
from webapp.run_files.references import beside

WITHOUT_FILES = ("single_turn", "tools")
"""Under these providers, `files` can only mean the environment's."""


@contextmanager
def paths_set_aside(environment: dict[str, Any], folder: Path) -> Iterator[None]:
    """Within the block each `files` is as the server would take it. After it, it also has its paths by name."""
    owners = _owners(environment)
    paths = {place: _take_paths(owner, place, folder) for place, owner in owners.items()}
    if not _is_project(paths, environment.get("provider")):
        for place, named in paths.items():
            owners[place]["files"] |= {name: {"file": str(path.absolute())} for name, path in named.items()}
        paths = {}
    yield
    for place, named in paths.items():
        owners[place]["files"] |= named


def _owners(environment: dict[str, Any]) -> dict[str, dict[str, Any]]:
    owners, provider = {"files": environment}, environment.get("provider")
    if isinstance(provider, dict):
        if provider.get("kind") in WITHOUT_FILES and "files" in provider:
            if "files" in environment:
                raise InvalidInput(
                    {"provider.files": "Name these in the environment's `files`, with the others."}
                )
            environment["files"] = provider.pop("files")
        if provider.get("kind") == "command":
            owners |= {"provider.files": provider, "provider.verify.files": provider.get("verify", {})}
    return {
        place: owner
        for place, owner in owners.items()
        if isinstance(owner, dict) and isinstance(owner.get("files"), str | list | dict)
    }


def _take_paths(owner: dict[str, Any], place: str, folder: Path) -> dict[str, Path]:
    given, owner["files"] = owner["files"], {}
    if isinstance(given, str):
        sources = [("." if os.path.isdir(beside(folder, given)) else Path(given).name, given)]  # noqa: PTH112
    elif isinstance(given, list):
        sources = [(_name_of(str(each), folder), str(each)) for each in given]
    else:
        is_path = {name: isinstance(each, dict) and each.keys() == {"file"} for name, each in given.items()}
        sources = [(name, str(each["file"])) for name, each in given.items() if is_path[name]]
        owner["files"] = {name: each for name, each in given.items() if not is_path[name]}
    paths: dict[str, Path] = {}
    for name, source in sources:
        path = beside(folder, source)
        try:
            if not source.strip():
                raise ValueError("Give a path. `.` is the run file's own folder.")
            check_names([] if name == "." and path.is_dir() else [name])
            path.stat()
            if paths.setdefault(name, path) != path:
                raise ValueError(f"Both {paths[name]} and {path} would become '{name}'.")
        except OSError as error:
            raise InvalidInput({f"{place}.{name}": f"Cannot read {path}: {error.strerror}."}) from None
        except ValueError as error:
            raise InvalidInput({place: str(error)}) from None
    return paths


def _name_of(source: str, folder: Path) -> str:
    """What lies outside the run file's folder goes by its last part."""
    plain = Path(os.path.normpath(source))
    is_elsewhere = plain.is_absolute() or plain.parts[:1] in (("..",), ("~",))
    return Path(os.path.abspath(beside(folder, source))).name if is_elsewhere else plain.as_posix()  # noqa: PTH100


def _is_project(paths: dict[str, dict[str, Path]], provider: Any) -> bool:
    every = [(name, path) for named in paths.values() for name, path in named.items()]
    if paths.get("files") or len(every) > MAX_TEXTS or not all(path.is_file() for _, path in every):
        return True
    if sum(path.stat().st_size for _, path in every) > MAX_FILES_CHARS:
        return True
    match provider:
        case {"sandbox": {"python": str()}}:  # It has its packages.
            return not all(_is_text(path) for _, path in every)
    return any(Path(name).name in MANIFESTS or not _is_text(path) for name, path in every)


def _is_text(path: Path) -> bool:
    try:
        return "\0" not in path.read_text(encoding="utf-8")
    except (OSError, ValueError):
        return False
