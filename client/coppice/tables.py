"""Rows, dataframes and `datasets.Dataset`s as a file to upload. None of their libraries is imported."""

import base64
import datetime
import decimal
import hashlib
import io
import json
import os
import re
import tempfile
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

from coppice import image_files
from coppice.connection import UPLOAD_TIMEOUT, Connection
from coppice.errors import CoppiceError
from coppice.records import Json

MAX_NAME_LENGTH = 200
_IMAGE_FILE = re.compile(rb"(?P<png>\x89PNG)|(?P<jpeg>\xff\xd8\xff)|(?P<webp>RIFF.{4}WEBP)", re.DOTALL)

Images = Path | bool
"""A folder or a zip archive of the images that a table names. True for those that it names beside itself."""


def upload(
    connection: Connection,
    path: Path,
    name: str,
    project: int | None,
    images: Images = False,
    *,
    reuse: bool = False,
) -> Json:
    """With `reuse`, the project's dataset of the same content will do, whatever its name."""
    fields: Json = {"name": name} if project is None else {"name": name, "project": project}
    fields |= {"reuse": "true"} if reuse else {}
    with _parts(path, images) as files:
        return dict(connection.request("POST", "datasets/", data=fields, files=files, timeout=UPLOAD_TIMEOUT))


def digest(path: Path, images: Images = False) -> str:
    """Of all that `upload` would send."""
    with _parts(path, images) as files:
        return "".join(hashlib.file_digest(file, "sha256").hexdigest() for _, file in files.values())


@contextmanager
def _parts(path: Path, images: Images) -> Iterator[dict[str, tuple[str, Any]]]:
    with ExitStack() as stack:

        def part(source: Path | Mapping[str, Path]) -> tuple[str, Any]:
            if isinstance(source, Path):
                return source.name, stack.enter_context(source.open("rb"))
            image_files.pack(source, packed := stack.enter_context(tempfile.TemporaryFile()))
            return "files.zip", packed

        parts = {"file": part(image_files.within(path, tables=True) if path.is_dir() else path)}
        if isinstance(images, Path):
            if not images.exists():
                raise CoppiceError(f"images: There is no folder or zip archive {images}.")
            parts["images"] = part(image_files.within(images, tables=False) if images.is_dir() else images)
        elif images and path.is_file() and (named := image_files.named_by(path)):
            parts["images"] = part(named)
        yield parts


def as_file(data: Any, field: str, scratch: Path) -> Path:
    """A path as it is, and anything else as JSONL within `scratch`."""
    if isinstance(data, str | os.PathLike):
        if not (path := Path(data).expanduser()).is_file() and not (os.fspath(data) and path.is_dir()):
            raise CoppiceError(f"{field}: There is no file {path}.")
        return path
    path = Path(tempfile.mkdtemp(dir=scratch)) / "rows.jsonl"
    with path.open("w", encoding="utf-8") as file:
        for index, row in enumerate(_rows(data, field)):
            if not isinstance(row, Mapping):
                raise CoppiceError(f"{field}: Row {index} is a {type(row).__name__}, and should be a dict.")
            try:
                file.write(json.dumps(dict(row), default=json_value, ensure_ascii=False) + "\n")
            except (TypeError, ValueError) as error:
                raise CoppiceError(f"{field}: Row {index}, column '{_bad_column(row)}': {error}") from None
    return path


def _rows(data: Any, field: str) -> Iterable[Any]:
    if isinstance(data, Mapping):
        keys = ", ".join(map(str, list(data)[:10]))
        raise CoppiceError(f"{field}: Give a list of rows or one split, not a mapping of {keys}.")
    if hasattr(data, "with_format"):  # datasets
        return data.with_format(None)
    if hasattr(data, "iter_rows"):  # polars
        return data.iter_rows(named=True)
    if hasattr(data, "to_pylist"):  # pyarrow
        return data.to_pylist()
    if hasattr(data, "itertuples"):  # pandas
        if len(set(data.columns)) < len(data.columns):
            raise CoppiceError(f"{field}: Two columns have the same name.")
        return (data.reset_index() if any(data.index.names) else data).to_dict("records")
    if not isinstance(data, Iterable):
        raise CoppiceError(
            f"{field}: Give rows, a path, a dataframe or a Dataset, not {type(data).__name__}."
        )
    return data


def _bad_column(row: Mapping[Any, Any]) -> Any:
    for column, value in row.items():
        try:
            json.dumps({column: value}, default=json_value, ensure_ascii=False).encode()
        except (TypeError, ValueError):
            return column
    return None


def json_value(value: Any) -> Any:
    """What JSON has in place of a value that it lacks."""
    if type(value).__name__ in ("NAType", "NaTType"):
        return None
    if isinstance(value, datetime.date | datetime.time):
        return value.isoformat()
    if isinstance(value, datetime.timedelta):
        return value.total_seconds()
    if isinstance(value, decimal.Decimal | uuid.UUID | os.PathLike):
        return str(value)
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):  # numpy and torch
        return value.tolist()
    if hasattr(value, "getbands"):  # Pillow
        modes = ("1", "L", "LA", "P", "RGB", "RGBA", "I;16")
        picture = (
            value if value.mode in modes else value.convert("RGBA" if "A" in value.getbands() else "RGB")
        )
        picture.save(content := io.BytesIO(), "PNG", exif=value.getexif() or None)  # It says which way is up.
        value = content.getvalue()
    if isinstance(value, bytes) and (kind := _IMAGE_FILE.match(value)):
        return f"data:image/{kind.lastgroup};base64,{base64.b64encode(value).decode()}"
    raise TypeError(f"JSON cannot hold a value of type {type(value).__name__}.")
