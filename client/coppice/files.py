"""Uploads the folders and files that an environment's `files` settings name."""

import hashlib
import os
import shutil
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from .gitignore import Rules, inherited_rules

# The server's limits, so that a folder past them is refused before it is read.
MAX_FILES = 10_000
MAX_UNPACKED_BYTES = 2**30
MAX_BYTES = 256 * 2**20
UPLOAD_SECONDS = 600
NEVER = (".git", "__pycache__", ".DS_Store")
HARMLESS_DOTENV = (".example", ".sample", ".template")


class FilesError(ValueError):
    """What a `files` setting names cannot be uploaded."""


class _File(NamedTuple):
    path: Path
    depth: int
    """How far it lies below what was named: 0 if it was named itself."""


def uploaded(spec: dict[str, Any], project: int | None, request: Callable[..., Any]) -> dict[str, Any]:
    """A copy of `spec`, with the paths of each `files` as a `files_archive` that the server has.

    A `files` may be a folder, whose contents it stands for, a list of paths, or paths and texts by name.
    Without `project`, that of the spec's `dataset` is used, or else the user's usual one.
    """
    owners = {"files": (spec := dict(spec))}
    if isinstance(spec.get("provider"), Mapping):
        owners["provider.files"] = provider = spec["provider"] = dict(spec["provider"])
        if isinstance(provider.get("verify"), Mapping):
            owners["provider.verify.files"] = provider["verify"] = dict(provider["verify"])
    found = {}
    for place, owner in owners.items():
        if paths := _take_paths(owner):
            try:
                found[place] = _gathered(paths)
            except (OSError, FilesError) as error:
                raise FilesError(f"{place}: {_explained(error)}") from None
    private = {file.path.resolve(): file.depth for file in found.get("provider.verify.files", {}).values()}
    if found and project is None and type(spec.get("dataset")) is int:
        project = request("GET", f"datasets/{spec['dataset']}/")["project"]
    for place, files in found.items():
        # What the verifier names more closely is its own, though it lies in a folder that the agent gets.
        kept = {
            name: file.path
            for name, file in files.items()
            if file.depth <= private.get(file.path.resolve(), file.depth)
        }
        if kept:
            owners[place]["files_archive"] = _sent(kept, place, project, request)
    return spec


def digest(path: Path) -> str:
    """A hash of the names and contents of what `path` would upload."""
    try:
        files = _gathered([("." if path.is_dir() else path.name, path)], strict=False)
        return _digest_of({name: file.path for name, file in files.items()})
    except OSError as error:
        raise FilesError(_explained(error)) from None


def places_of(files: Any) -> dict[Path, PurePosixPath]:
    """Where on a worker each file and folder will be that a `files` setting uploads."""
    try:
        found = _gathered(_take_paths({"files": files}), strict=False)
    except OSError as error:
        raise FilesError(_explained(error)) from None
    places: dict[Path, PurePosixPath] = {}
    for name, file in found.items():
        path, place = file.path.resolve(), PurePosixPath(name)
        places.update([(path, place), *zip(path.parents, place.parents, strict=False)][: file.depth + 1])
    return places


def _name_of(path: str | os.PathLike[str]) -> str:
    """Where an item of a list goes: to the same relative path, or under its last part if it lies elsewhere."""
    plain = Path(os.path.normpath(path))
    is_elsewhere = plain.is_absolute() or plain.parts[:1] in (("..",), ("~",))
    return Path(os.path.abspath(plain)).name if is_elsewhere else plain.as_posix()  # noqa: PTH100


def _take_paths(owner: dict[str, Any]) -> list[tuple[str, Path]]:
    """Each path in `owner["files"]` with its name. Texts stay there."""
    given, texts = owner.get("files"), {}
    if isinstance(given, str | os.PathLike):
        path = Path(given).expanduser()
        paths = [("." if path.is_dir() else path.name, path)]
    elif isinstance(given, list | tuple):
        paths = [(_name_of(each), Path(each).expanduser()) for each in given]
    elif isinstance(given, Mapping):
        paths = [(name, Path(each)) for name, each in given.items() if isinstance(each, os.PathLike)]
        texts = {name: each for name, each in given.items() if not isinstance(each, os.PathLike)}
    else:
        return []
    owner["files"] = texts
    return paths


def _gathered(paths: list[tuple[str, Path]], *, strict: bool = True) -> dict[str, _File]:
    """Unless `strict`, a link that leads out of its folder is skipped, since a list may name it beside that."""
    files: dict[str, _File] = {}
    size, named = 0, {path.absolute() for _, path in paths}
    for name, path in paths:
        place = PurePosixPath(name)
        for relative, file in _within(path.absolute(), len(place.parts), named, strict):
            key = (place / relative).as_posix()
            if key in files and not files[key].path.samefile(file):
                raise FilesError(f"Both {files[key].path} and {file} would become '{key}'.")
            if key.encode(errors="replace").decode() != key:
                raise FilesError(f"The name {key!a} is not UTF-8. Rename the file.")
            size += 0 if key in files else file.stat().st_size
            if key not in files or len(relative.parts) < files[key].depth:
                files[key] = _File(file, len(relative.parts))
            if len(files) > MAX_FILES or size > MAX_UNPACKED_BYTES:
                limit = f"{MAX_FILES:,} files" if len(files) > MAX_FILES else "1 GiB"
                raise FilesError(f"With {file} it passes the limit of {limit}. Leave some out in .gitignore.")
    return files


def _within(path: Path, levels: int, named: set[Path], strict: bool) -> Iterator[tuple[PurePosixPath, Path]]:
    """A file that is named is taken whatever .gitignore says."""
    if not path.is_dir():
        if path.exists() and not path.is_file():
            raise FilesError(f"{path} is neither a file nor a folder.")
        yield PurePosixPath(), path
        return
    if path.name == ".git" or _is_virtual_environment(path):
        raise FilesError(
            f"{path} is a virtual environment or git's own folder, and those are never uploaded."
        )
    root, links, files = path.resolve(), [], []
    for entry in _walk(root, inherited_rules(root, levels)):
        if not entry.is_symlink():
            files.append(entry)
            yield PurePosixPath(entry.relative_to(root).as_posix()), entry
        elif path / entry.relative_to(root) not in named:
            links.append(entry)
    for link in links:  # Each becomes a copy. None may bring in what the folder would not upload anyway.
        target = Path(os.path.realpath(link))
        reached = [] if target in root.parents else [file for file in files if file.is_relative_to(target)]
        if strict and not reached:
            raise FilesError(
                f"{link} is a link to {target}, which is not among the folder's files. "
                "Name the link in the list too, or leave it out in .gitignore."
            )
        for file in reached:
            yield PurePosixPath((link.relative_to(root) / file.relative_to(target)).as_posix()), file
    if not files:
        raise FilesError(f"{path} has no file, or .gitignore leaves out all of them. Name those you need.")


def _walk(folder: Path, rules: Rules) -> Iterator[Path]:
    rules = rules.extended(folder)
    for entry in sorted(folder.iterdir()):
        is_folder = entry.is_dir() and not entry.is_symlink()
        if entry.name in NEVER or _holds_secrets(entry.name) or rules.ignores(entry, is_folder):
            continue
        if _is_virtual_environment(entry):
            continue
        if is_folder:
            yield from _walk(entry, rules)
        elif entry.is_symlink() or entry.is_file():
            yield entry


def _holds_secrets(name: str) -> bool:
    return name in (".env", ".envrc") or (name.startswith(".env.") and not name.endswith(HARMLESS_DOTENV))


def _is_virtual_environment(path: Path) -> bool:
    return (path / "pyvenv.cfg").exists() or (path / "conda-meta").is_dir()


def _is_executable(path: Path) -> bool:
    with path.open("rb") as file:
        return bool(path.stat().st_mode & 0o100) or file.read(2) == b"#!"


def _digest_of(files: Mapping[str, Path]) -> str:
    """As the server computes it. It does not depend on times, order or compression."""
    whole = hashlib.sha256()
    for name, path in sorted(files.items()):
        content = hashlib.sha256()
        with path.open("rb") as file:
            while block := file.read(2**20):
                content.update(block)
        whole.update(f"{name}\0{_is_executable(path):d}{content.hexdigest()}".encode())
    return whole.hexdigest()


def _sent(files: Mapping[str, Path], place: str, project: int | None, request: Callable[..., Any]) -> str:
    fields = {} if project is None else {"project": project}
    if request("GET", "file-archives/", params={"digest": (known := _digest_of(files)), **fields})["results"]:
        return known
    with tempfile.TemporaryFile() as packed:
        with zipfile.ZipFile(packed, "w") as archive:
            for name, path in sorted(files.items()):
                entry = zipfile.ZipInfo(name)
                entry.compress_type = zipfile.ZIP_DEFLATED
                entry.external_attr = (0o100755 if _is_executable(path) else 0o100644) << 16
                with path.open("rb") as source, archive.open(entry, "w") as sink:
                    shutil.copyfileobj(source, sink)
                if packed.tell() > MAX_BYTES:
                    raise FilesError(f"{place}: With {path} it passes the limit of 256 MiB, once compressed.")
        packed.seek(0)
        body = {"data": fields, "files": {"file": ("files.zip", packed)}, "timeout": UPLOAD_SECONDS}
        return str(request("POST", "file-archives/", **body)["digest"])


def _explained(error: Exception) -> str:
    return f"Cannot read {error.filename}: {error.strerror}." if isinstance(error, OSError) else str(error)
