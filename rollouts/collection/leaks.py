"""Warns where an agent or its tools could read what is meant to be hidden from them."""

import contextlib
import gzip
import io
import json
import os
import re
import time
import zipfile
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from pathlib import Path, PurePath
from typing import Any

from rollouts.environment import EnvironmentSpec
from rollouts.prompts.columns import cell
from rollouts.prompts.tasks import Tasks
from rollouts.providers.command import CommandConfig
from rollouts.sandbox.archives import Entry, blocks_of
from rollouts.sandbox.bubblewrap import service_home
from rollouts.sandbox.codebase import UsesCodebase
from rollouts.sandbox.config import Exposure

SEARCH_SECONDS = 10
READ_MIB = 32
SAMPLED_ROWS = 16
ENOUGH_ROWS = 4
TELLING_CHARS = 16
MOST_NAMED = 3
TABLES = {".csv", ".tsv", ".txt", ".json", ".jsonl", ".ndjson", ".yaml", ".yml", ".sql", ".gz", ".zip"}
TABLES |= {".parquet", ".xlsx", ".arrow", ".db", ".sqlite", ".sqlite3"}
SKIPPED = {".git", "node_modules", "site-packages"}

Reader = Callable[[], bytes]


def leak_warnings(spec: EnvironmentSpec, datasets: Sequence[Tasks]) -> list[str]:
    """It looks for rows by their text, so it finds copies in other formats, and proves no absence."""
    warnings = list(_of_the_verifier(spec.provider)) if isinstance(spec.provider, CommandConfig) else []
    samples = [_Sample(tasks, spec.hidden_columns) for tasks in datasets if spec.hidden_columns]
    found: dict[str, list[str]] = {}
    for name, read in _exposed(spec, time.monotonic() + SEARCH_SECONDS) if samples else ():
        with contextlib.suppress(Exception):  # What cannot be read here is left alone, whatever its fault.
            content = _searchable(name, read())
            if columns := [column for sample in samples for column in sample.columns_in(content)]:
                found[name] = columns
    if found:
        hidden = ", ".join(dict.fromkeys(column for columns in found.values() for column in columns))
        names = ", ".join(list(found)[:MOST_NAMED]) + " and more" * (len(found) > MOST_NAMED)
        warnings.append(
            f"The agent or its tools can read hidden columns ({hidden}) of the dataset in {names}. A model may "
            "learn to copy them. Leave the dataset out of `files` and `mounts`."
        )
    return warnings


def _of_the_verifier(provider: CommandConfig) -> Iterator[str]:
    if provider.verify and (codebase := provider._codebase) and codebase.is_project:
        for argument in map(os.path.normpath, provider.verify.command):
            if argument in codebase.public and argument not in codebase.private:
                yield (
                    f"The verifier runs {argument}, which the agent can read and change. If that is not meant, "
                    "name it in verify.files."
                )


class _Sample:
    def __init__(self, tasks: Tasks, hidden: Sequence[str]) -> None:
        indices = {*range(min(SAMPLED_ROWS, len(tasks))), *tasks.subset(SAMPLED_ROWS)}
        rows, self._hidden = [tasks.whole_row(index) for index in indices], hidden
        unshown = {column.casefold() for column in hidden}
        self._rows = [
            (_needle([value for column, value in row.items() if column.casefold() not in unshown]), row)
            for row in rows
        ]

    def columns_in(self, content: bytes) -> Iterator[str]:
        rows = [row for shown, row in self._rows if _holds(content, shown)]
        for column in self._hidden:
            needles = [each for row in rows if (each := _needle(cell(row, column))) and _holds(content, each)]
            # A short answer, such as 7, is in any file. So then the column's name must be there too.
            name = re.escape((column if column in self._rows[0][1] else column.rpartition(".")[2]).encode())
            field = rb"(?im)(?:^|[\"',;|>(\t]) *%b(?: *[\"',;|<:\t\r\n]| +(?:text|int|real|var|num))" % name
            telling = [each for each in needles if len(each) >= TELLING_CHARS]
            enough = min(ENOUGH_ROWS, len(self._rows) // 2 + 1)
            if len(telling) >= enough or (len(needles) >= enough and re.search(field, content)):
                yield column


def _needle(value: Any) -> str:
    """Its longest stretch that no format escapes, but for characters beyond ASCII."""
    if isinstance(value, dict | list):
        return max(map(_needle, value.values() if isinstance(value, dict) else value), key=len, default="")
    pieces = re.split(r"[\"'\\/<>&\0-\x1f]", "" if value is None else str(value))
    return max(pieces, key=len).strip()[:60]


def _holds(content: bytes, needle: str) -> bool:
    spellings = {needle.encode(errors="replace"), json.dumps(needle)[1:-1].encode()}
    spellings |= {
        needle.encode("cp1252", "replace"),
        needle.encode("utf-16-le", "replace").replace(b"\0", b""),
    }
    return any(each in content or each.lower() in content for each in spellings)


def _searchable(name: str, content: bytes) -> bytes:
    limit = READ_MIB * 2**20
    match PurePath(name).suffix.lower():
        case ".gz":
            content = gzip.GzipFile(fileobj=io.BytesIO(content)).read(limit)
        case ".xlsx" | ".zip":
            archive = zipfile.ZipFile(io.BytesIO(content))
            members = [each for each in archive.infolist()[:100] if each.compress_type in (0, 8)]
            content = b"\n".join(archive.open(each).read(limit // len(members)) for each in members)
        case ".parquet":
            from pyarrow import parquet  # Slow to import, and seldom needed.

            batch = next(parquet.ParquetFile(io.BytesIO(content)).iter_batches(batch_size=2000))
            content = json.dumps(batch.to_pylist(), default=str).encode()
    return content.replace(b"\0", b"").removeprefix(b"\xef\xbb\xbf").removeprefix(b"\xff\xfe")


def _exposed(spec: EnvironmentSpec, deadline: float) -> Iterator[tuple[str, Reader]]:
    provider = spec.provider
    if isinstance(provider, UsesCodebase) and provider._codebase:
        for name, content in provider._codebase.public.items():
            if PurePath(name).suffix.lower() in TABLES and time.monotonic() < deadline:
                yield name, partial(_head, content)
    exposures = [each for each in (provider, *vars(provider).values()) if isinstance(each, Exposure)]
    waiting = deque(Path(os.path.expanduser(mount)) for each in exposures for mount in each.mounts)  # noqa: PTH111
    mounts, home = set(waiting), service_home()
    while waiting and time.monotonic() < deadline:
        with contextlib.suppress(OSError):
            path = waiting.popleft()
            if path.is_file() and (path in mounts or path.suffix.lower() in TABLES):
                yield str(path), partial(_head, path)
            elif path.is_dir() and path.name not in SKIPPED and path.resolve() != home:
                waiting.extend(each for each in path.iterdir() if not each.is_symlink())


def _head(source: str | Entry | Path) -> bytes:
    if not isinstance(source, Path):
        return b"".join(islice(blocks_of(source), READ_MIB))
    with source.open("rb") as file:
        return file.read(READ_MIB * 2**20)
