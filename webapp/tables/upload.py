"""What a user uploads: a table, a table and a zip of the images that it names, or one zip that holds both."""

import functools
import io
import posixpath
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from rollouts.errors import InvalidInput
from rollouts.images.image import MAX_IMAGE_BYTES, BadImage
from rollouts.sandbox.archives import DAMAGE, Entry, read_archive
from webapp.tables.images import IMAGE_NAME, ImageFiles, find_images, plain_name
from webapp.tables.read import WORKBOOK, read_table
from webapp.tables.table import MAX_BYTES, Table, invalid, quoted, too_many_bytes

MAX_ARCHIVE_FILES = 100_000
TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".parquet", ".xlsx")
_ADDED = re.compile(r"(^|/)(\.|__MACOSX/|~\$)")
"""By macOS, Excel and version control."""


def read_upload(file: BinaryIO, filename: str, sheet: str = "", images: BinaryIO | None = None) -> Table:
    """Its rows have references that carry their images. Raises `InvalidInput`, or `TooLarge` past a limit."""
    try:
        beside = {} if images is None else _entries(images)
    except InvalidInput as error:
        raise type(error)({"images": error.problems["file"]}) from None
    if images is not None and not any(map(IMAGE_NAME.search, beside)):
        raise InvalidInput({"images": "the archive has no PNG, JPEG or WebP file"})
    if not is_archive(file):
        return _with_images(read_table(file, filename, sheet), beside, "")
    entries = _entries(file)
    table, folder = _table_among(entries, sheet)
    return _with_images(table, entries | beside, folder)


def columns_at(path: Path) -> list[str]:
    """Of a table, or of the one in a zip archive or a folder. No image is read."""
    if path.is_dir():
        files = {each.relative_to(path).as_posix(): each for each in path.rglob("*") if each.is_file()}
        return _table_among({name: each for name, each in files.items() if not _ADDED.search(name)})[
            0
        ].columns
    with path.open("rb") as file:
        return (_table_among(_entries(file))[0] if is_archive(file) else read_table(file, path.name)).columns


def _table_among(files: Mapping[str, Entry | Path], sheet: str = "") -> tuple[Table, str]:
    """With the folder that it is in."""
    if "[Content_Types].xml" in files:  # A workbook, with its parts in an unusual order.
        raise invalid("the file is an Office document that cannot be read. Save it again as .xlsx or CSV")
    if (name := _chosen_table(files, sheet)) is None:
        return _table_of_folders(files), ""
    own_sheet, found = sheet if plain_name(sheet) != name else "", files[name]
    if isinstance(found, Entry) and found.info.file_size > MAX_BYTES:
        raise too_many_bytes(" once unpacked")
    try:
        with found.open("rb") if isinstance(found, Path) else io.BytesIO(b"".join(found.blocks())) as file:
            return read_table(file, name, own_sheet), posixpath.dirname(name)
    except DAMAGE as error:
        raise invalid(f"{name} cannot be read: {error}") from None
    except InvalidInput as error:
        raise type(error)({field: f"{name}: {text}" for field, text in error.problems.items()}) from None


def is_archive(file: BinaryIO) -> bool:
    """A zip file that is no spreadsheet."""
    start, head = file.tell(), file.read(200)
    file.seek(start)
    return head.startswith(b"PK\x03\x04") and not WORKBOOK.match(head) and b"opendocument" not in head


def _entries(file: BinaryIO) -> dict[str, Entry]:
    entries = {plain_name(_spelled(each)): each for each in read_archive(file, MAX_ARCHIVE_FILES).values()}
    return {name: each for name, each in entries.items() if not _ADDED.search(name)}


def _spelled(entry: Entry) -> str:
    """macOS and Info-ZIP write UTF-8 names without the flag that says so."""
    if not entry.info.flag_bits & 0x800:
        with suppress(UnicodeError):
            return entry.info.filename.encode("cp437").decode()
    return entry.info.filename


def _chosen_table(names: Mapping[str, object], asked: str) -> str | None:
    """The one that `asked` names, else the only one, else the only `metadata` file. None if there is no table."""
    tables = sorted(name for name in names if name.lower().endswith(TABLE_SUFFIXES))
    if not tables or plain_name(asked) in tables:
        return plain_name(asked) if tables else None
    metadata = [name for name in tables if posixpath.basename(name).lower().startswith("metadata.")]
    if len(likely := metadata or tables) == 1 and (not asked or likely[0].lower().endswith(".xlsx")):
        return likely[0]
    more = f" and {len(tables) - 10:,} more" if len(tables) > 10 else ""
    raise InvalidInput(
        {"sheet": f"there are the tables {', '.join(tables[:10])}{more}. Name one, or give only its folder"}
    )


def _table_of_folders(entries: Mapping[str, object]) -> Table:
    """Without a table, each image is a row, and its folder is its label."""
    names = sorted(filter(IMAGE_NAME.search, entries))
    if not names:
        raise invalid("the archive or folder has neither a table nor images in it")
    folders = sorted({posixpath.dirname(name) for name in names})
    if len({posixpath.dirname(folder) for folder in folders}) > 1 or (len(folders) > 1 and "" in folders):
        # Such as train/cat and test/cat, whose held-out rows must not be trained on.
        raise invalid(
            f"there is no table, and the folders, from {quoted(folders[0])} to {quoted(folders[-1])}, are not "
            "side by side, one for each label. Upload each split by itself, or add a metadata.csv"
        )
    if len(folders) == 1:
        return Table(["image"], [{"image": name} for name in names])
    return Table(["image", "label"], [{"image": name, "label": name.split("/")[-2]} for name in names])


def _with_images(table: Table, entries: Mapping[str, Entry], folder: str) -> Table:
    readers = {
        name: functools.partial(_content, each) for name, each in entries.items() if IMAGE_NAME.search(name)
    }
    files = ImageFiles(readers, folder) if readers else None
    if not find_images(table, files) and files:
        raise invalid(f"no row names any of the images. A cell should hold a name such as {files.example!r}")
    return table


def _content(entry: Entry) -> bytes:
    """No more than shows that it is past the limit."""
    content = bytearray()
    try:
        for block in entry.blocks():
            content += block
            if len(content) > MAX_IMAGE_BYTES:
                break
    except DAMAGE as error:
        raise BadImage(f"The archive is damaged there: {error}.") from None
    return bytes(content)
