"""Uploaded files: a zip archive that is bounded, and whose names cannot lead out of a folder."""

import hashlib
import re
import stat
import threading
import zipfile
import zlib
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import IO, Any, TypeAlias, cast

from rollouts.errors import InvalidInput, TooLarge

MAX_FILES = 10_000
MAX_UNPACKED_BYTES = 2**30
MAX_DEPTH = 32
MAX_NAME_BYTES = 1024
MAX_LISTING_BYTES = 16 * 2**20
BLOCK_BYTES = 2**20
DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, OSError, ValueError, OverflowError, NotImplementedError)


@dataclass(frozen=True)
class Entry:
    """One file of an archive."""

    archive: zipfile.ZipFile
    info: zipfile.ZipInfo
    lock: threading.Lock

    @property
    def is_executable(self) -> bool:
        return bool(self.info.external_attr >> 16 & stat.S_IXUSR)

    def blocks(self) -> Iterator[bytes]:
        with self.lock:  # In some versions of Python, opening one file moves another's position.
            file = self.archive.open(self.info)
        with file:
            while True:
                with self.lock:
                    block = file.read(BLOCK_BYTES)
                if not block:
                    return
                yield block


Contents: TypeAlias = Mapping[str, str | Entry]
"""Files by relative name."""


def blocks_of(content: str | Entry) -> Iterator[bytes]:
    return iter([content.encode(errors="replace")]) if isinstance(content, str) else content.blocks()


def check_names(names: Collection[str]) -> None:
    """Raises `ValueError` unless they can all be files of one folder."""
    for name in names:
        parts = name.split("/")
        if re.search("[\0\ud800-\udfff]", name) or any(
            part in ("", ".", "..") or len(part.encode()) > 255 for part in parts
        ):
            raise ValueError(f"{name!r} is not a file's name inside the folder, such as 'src/main.py'.")
        if clash := next((str(each) for each in PurePosixPath(name).parents if str(each) in names), None):
            raise ValueError(f"'{clash}' cannot be both a file and a folder.")


def read_archive(file: IO[bytes], max_files: int | None = None) -> dict[str, Entry]:
    """Checks the listing alone. No entry gives more bytes than it states there."""
    max_files = max_files or MAX_FILES
    try:
        archive, lock = zipfile.ZipFile(cast(IO[bytes], _BoundedReads(file, max_files))), threading.Lock()
    except DAMAGE as error:
        raise InvalidInput({"file": f"It is not a zip archive that can be read: {error}."}) from None
    listed = [info for info in archive.infolist() if not info.filename.endswith("/")]
    if len(listed) > max_files:
        raise TooLarge({"file": f"It has more than the limit of {max_files:,} files."})
    if sum(info.file_size for info in listed) > MAX_UNPACKED_BYTES:
        raise TooLarge({"file": f"Unpacked, it is larger than the limit of {MAX_UNPACKED_BYTES >> 30} GiB."})
    entries: dict[str, Entry] = {}
    for info in listed:
        if problem := "is there twice" if info.filename in entries else _problem(info):
            raise InvalidInput({"file": f"{info.filename[:200]!r} {problem}."})
        entries[info.filename] = Entry(archive, info, lock)
    try:
        check_names(entries)
    except ValueError as error:
        raise InvalidInput({"file": str(error)}) from None
    if not entries:
        raise InvalidInput({"file": "The archive has no file."})
    return entries


def digest_of(entries: Mapping[str, Entry]) -> str:
    """Of names, contents and the right to execute, as the client computes it. It also finds any damage."""
    whole = hashlib.sha256()
    for name, entry in sorted(entries.items()):
        content = hashlib.sha256()
        try:
            for block in entry.blocks():
                content.update(block)
        except DAMAGE as error:
            raise InvalidInput({"file": f"{name!r} is damaged: {error}."}) from None
        whole.update(f"{name}\0{entry.is_executable:d}{content.hexdigest()}".encode())
    return whole.hexdigest()


def _problem(info: zipfile.ZipInfo) -> str | None:
    if info.filename.count("/") >= MAX_DEPTH or len(info.filename.encode()) > MAX_NAME_BYTES:
        return f"is past the limit of {MAX_DEPTH} levels or {MAX_NAME_BYTES:,} bytes for a name"
    if stat.S_IFMT(info.external_attr >> 16) not in (0, stat.S_IFREG):
        return "is a link or a device. An archive may hold only plain files"
    if info.flag_bits & 1:
        return "is encrypted"
    if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):  # The others unpack unbounded.
        return "is not compressed with deflate, as zip does by default"
    return None


class _BoundedReads:
    """`ZipFile` reads the whole listing at once, and makes an object of each line before any can be counted."""

    def __init__(self, file: IO[bytes], max_files: int) -> None:
        self._file, self._max_files = file, max_files

    def read(self, size: int = -1) -> bytes:
        if size > MAX_LISTING_BYTES:
            raise TooLarge({"file": f"It has more than the limit of {self._max_files:,} files."})
        return self._file.read(size)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._file, name)
