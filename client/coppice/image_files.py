"""The image files that go with a table, and a zip archive of them."""

import json
import os
import posixpath
import re
import shutil
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO

from coppice.errors import CoppiceError

MAX_BYTES = 256 * 2**20
"""The server's limit for an upload."""
# With the formats that the server refuses, so that it can say so.
_IMAGE = re.compile(r"\.(png|jpe?g|jfif|webp|gif|bmp|tiff?|heic|avif)\b", re.IGNORECASE)
_TABLES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".parquet", ".xlsx")
_LONGEST_NAME = 500


def within(folder: Path, *, tables: bool) -> dict[str, Path]:
    """Its images, and its tables if they are wanted. A row may name them with or without the folder's own name."""
    found = {}
    for parent, folders, names in os.walk(folder):
        folders[:] = [each for each in folders if not each.startswith(".")]
        for path in (Path(parent, name) for name in names if not name.startswith(".")):
            if _IMAGE.fullmatch(path.suffix) or (tables and path.suffix.lower() in _TABLES):
                found[f"{folder.resolve().name or 'files'}/{path.relative_to(folder).as_posix()}"] = path
    if not found:
        raise CoppiceError(f"The folder {folder} has no {'table or ' * tables}images.")
    return found


def named_by(table: Path) -> dict[str, Path]:
    """The images that a CSV or JSON file names, in its folder or below. No name leads outside that."""
    content = table.read_bytes() if table.stat().st_size <= MAX_BYTES else b""
    if content.startswith((b"PAR1", b"PK")):
        return {}
    try:
        text = content.decode(json.detect_encoding(content))
    except UnicodeDecodeError:
        text = content.decode("cp1252", "replace")
    found = {}
    for suffix in _IMAGE.finditer(text):
        for name in _readings(text[max(0, suffix.start() - _LONGEST_NAME) : suffix.end()]):
            is_within = not name.startswith(("/", "../")) and ":" not in name
            if is_within and os.path.isfile(table.parent / name):  # noqa: PTH113 (Path's raises for a long name)
                found[name] = table.parent / name
                break
    return found


def _readings(ending: str) -> Iterator[str]:
    """Of the name at the end of some text, the longest first. Which signs part its cells is not known here."""
    ending = re.split(r'["\r\n\t]', ending)[-1]
    for start in (0, *(sign.end() for sign in re.finditer(r"[,;|']", ending))):
        spellings = [ending[start:]]
        with suppress(ValueError):
            spellings.append(json.loads(f'"{spellings[0]}"'))
        yield from (posixpath.normpath(each.strip().replace("\\", "/")) for each in spellings)


def pack(files: Mapping[str, Path], into: IO[bytes]) -> None:
    """The same files always give the same archive, by which the server knows that it has them."""
    try:
        if (size := sum(path.stat().st_size for path in files.values())) > MAX_BYTES:
            raise CoppiceError(
                f"The files have {size >> 20:,} MiB, and an upload's limit is {MAX_BYTES >> 20}."
            )
        with zipfile.ZipFile(into, "w") as archive:
            for name, path in sorted(files.items()):
                with path.open("rb") as source, archive.open(zipfile.ZipInfo(name), "w") as target:
                    shutil.copyfileobj(source, target)
    except OSError as error:
        raise CoppiceError(f"Cannot read {error.filename}: {error.strerror}.") from None
    into.seek(0)
