"""Finds the images in a table's cells, and puts references that carry them in their place. Nothing is fetched."""

import ast
import base64
import posixpath
import re
import time
import unicodedata
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

from rollouts.chat.json_values import read_json
from rollouts.errors import InvalidInput, TooLarge
from rollouts.images.content import is_image_part
from rollouts.images.image import BadImage, Image, is_image_file, is_image_url
from rollouts.images.recognising import is_reference
from rollouts.images.references import Reference
from rollouts.prompts.templates import PROMPT_COLUMNS, TOOLS_COLUMN
from webapp.tables.table import MAX_DEPTH, Table, invalid, nests_deeper, quoted, row_name, too_large

MAX_IMAGE_SECONDS = 600
# With the formats that are refused, so that a row which names one is not taken for text.
_SUFFIX = r"\.(png|jpe?g|jfif|webp|gif|bmp|tiff?|heic|avif)"
IMAGE_NAME = re.compile(rf"{_SUFFIX}\s*\Z", re.IGNORECASE)
_HOLDS_IMAGES = re.compile(rf"""data:image|{_SUFFIX}["']""", re.IGNORECASE)
_PARQUET_BYTES = "data:application/octet-stream;base64,"
_OTHER_FORMAT = re.compile(
    r"(?i:data:image/(?!png|jpe?g|webp))|data:[^,]{0,200};base64,(R0lGOD|Qk|SUkq|TU0A|AAA)"
)
"""By its label, or as GIF, BMP, TIFF, ICO and AVIF begin."""
_IMAGE_COLUMN = re.compile(r"image|img|picture|photo|screenshot", re.IGNORECASE)
_BEGINNINGS = ("data:", "DATA:", "http://", "https://", "[", "{")
Place = tuple[str, ...]
"""A column, and the keys within it."""


class ImageFiles:
    """The images beside a table. `folder` is where the table is among them."""

    def __init__(self, readers: Mapping[str, Callable[[], bytes]], folder: str = "") -> None:
        self._readers = {plain_name(name): read for name, read in readers.items()}
        self._folded: dict[str, list[str]] = {}
        for name in self._readers:
            self._folded.setdefault(name.casefold(), []).append(name)
        shared = posixpath.commonprefix(list(self._readers)).rpartition("/")[0]
        self._folders = list(dict.fromkeys([folder, "", shared.partition("/")[0], shared]))
        self._read: dict[str, Image] = {}

    @property
    def example(self) -> str:
        return min(self._readers)

    def image(self, name: str) -> Image | None:
        for path in (plain_name(posixpath.join(folder, name.strip())) for folder in self._folders):
            # A table that was written on Windows or macOS need not spell a name's case as its file does.
            found = [path] if path in self._readers else self._folded.get(path.casefold(), [])
            if len(found) == 1:
                if found[0] not in self._read:
                    self._read[found[0]] = Image.from_bytes(self._readers[found[0]]())
                return self._read[found[0]]
        return None


def plain_name(name: str) -> str:
    return posixpath.normpath(unicodedata.normalize("NFC", name).replace("\\", "/"))


def find_images(table: Table, files: ImageFiles | None = None) -> bool:
    """Changes the rows in place, and says whether any has an image. Raises `InvalidInput`, naming the row.

    A table without `files` may well be meant as text. So a column of it changes only if all of it can.
    """
    finder = _Finder(files)
    changed: dict[str, dict[int, Any]] = {}
    texts: set[str] = set()
    for index, row in enumerate(table.rows):
        finder.index = index
        for column, value in row.items():
            # Most cells are plain text, and there may be millions.
            if isinstance(value, str) and not files and not value.startswith(_BEGINNINGS):
                if column not in texts and value.strip():
                    texts.add(column)
            elif isinstance(value, str | list | dict) and column != TOOLS_COLUMN:
                before, found = finder.count, finder.cell(value, (column,))
                if finder.count > before:
                    changed.setdefault(column, {})[index] = found
    for place, problem in finder.doubts.items():
        if files and place in finder.places:
            raise invalid(problem)
    mixed = set() if files else {*finder.doubts, *finder.texts, *((column,) for column in texts)}
    for place, refusal in finder.broken.items():
        if place not in mixed and _is_for_images(place):
            raise refusal
    kept = {place[0] for place in (mixed & finder.places) | finder.broken.keys()}
    for column in changed.keys() - kept:
        for index, found in changed[column].items():
            table.rows[index][column] = found
    return any(place[0] not in kept for place in finder.places)


def _is_for_images(place: Place) -> bool:
    return place[0] in PROMPT_COLUMNS or any(map(_IMAGE_COLUMN.search, place))


class _Finder:
    def __init__(self, files: ImageFiles | None) -> None:
        self._files, self._deadline = files, time.monotonic() + MAX_IMAGE_SECONDS
        self.index, self.count = 0, 0
        self.places: set[Place] = set()
        """Where some row has an image."""
        self.doubts: dict[Place, str] = {}
        """The first value of each place that may be meant as an image and is none. It counts among `places`."""
        self.texts: set[Place] = set()
        self.broken: dict[Place, InvalidInput] = {}

    def cell(self, value: Any, place: Place) -> Any:
        """A spreadsheet's cell can hold a list only as text: JSON, or Python's as pandas writes it."""
        is_json = isinstance(value, str) and value.startswith(("[", "{"))
        if not (is_json and (self._files or _is_for_images(place)) and _HOLDS_IMAGES.search(value)):
            return self._value(value, place)
        parsed, before = _parsed(value), self.count
        found = value if nests_deeper(parsed, MAX_DEPTH) else self._value(parsed, place)
        return found if self.count > before else value

    def _value(self, value: Any, place: Place) -> Any:
        if isinstance(value, list):
            return [self._value(each, place) for each in value]
        if not isinstance(value, dict):
            return self._image(value, place) or value if isinstance(value, str) else value
        if "role" in value:  # Whatever else a message holds is text, such as a tool call's arguments.
            is_parts = isinstance(value.get("content"), list)
            return {**value, "content": self._parts(value["content"], place)} if is_parts else value
        if is_reference(value):
            self.places.add(place)
            return value
        if is_image_part(value) or value.keys() == {"bytes", "path"}:
            return self._part(value, place) or value
        return {key: self._value(each, (*place, key)) for key, each in value.items()}

    def _parts(self, parts: list[Any], place: Place) -> list[Any]:
        return [self._value(each, (*place, "content")) if is_image_part(each) else each for each in parts]

    def _part(self, part: dict[str, Any], place: Place) -> Reference | None:
        """As OpenAI, Anthropic, transformers or a `datasets` image column has it."""
        if isinstance(content := part.get("bytes"), str):
            if is_image_url(content) or _OTHER_FORMAT.match(content):
                return self._image(content, place)
            if _is_for_images(place) or IMAGE_NAME.search(str(part.get("path"))) or _begins_as_image(content):
                return self._checked(lambda: Image.from_bytes(_bytes_in(content)), place)
            return self._doubt(place, "the image is no PNG, JPEG or WebP file")
        if isinstance(data := part.get("data"), str):
            url = data if data.startswith("data:") else f"data:;base64,{data}"
            return self._checked(lambda: Image.from_url(url), place)
        for inner in map(part.get, ("image_url", "image", "url", "source", "path")):
            if isinstance(inner, str):
                return self._image(inner, place)
            if isinstance(inner, dict):
                return self._part(inner, place)
        return None

    def _image(self, text: str, place: Place) -> Reference | None:
        if (is_image_url(text) and not _OTHER_FORMAT.match(text)) or _begins_as_image(text):
            return self._checked(lambda: Image.from_url(text), place)
        if text.startswith("data:") and " " not in text[:40]:
            return self._doubt(place, "the image is no PNG, JPEG or WebP file in a base64 data: URL")
        if text.startswith(("http://", "https://")) and place not in self.doubts:
            return self._doubt(
                place, f"{quoted(text)} is a URL, and images are never fetched. Upload the file"
            )
        if (files := self._files) and IMAGE_NAME.search(text[-20:]):
            found = self._checked(lambda: files.image(text), place, f"{quoted(text)}: ")
            return found or self._doubt(place, f"there is no file {quoted(text)} among the images")
        if text.strip():
            self.texts.add(place)
        return None

    def _checked(self, read: Callable[[], Image | None], place: Place, name: str = "") -> Reference | None:
        if time.monotonic() > self._deadline:
            raise too_large(f"the images take longer to check than the limit of {MAX_IMAGE_SECONDS} s")
        try:
            if (image := read()) is None:
                return None
        except BadImage as error:
            cause = " ".join(error.problems.values()).removesuffix(".")
            refuse = too_large if isinstance(error, TooLarge) else invalid
            refusal = refuse(f"{self._where(place)}: {name}{cause[0].lower()}{cause[1:]}")
            if self._files:
                raise refusal from None
            self.broken.setdefault(place, refusal)
            return None
        self.places.add(place)
        self.count += 1
        return Reference(image)

    def _doubt(self, place: Place, problem: str) -> Any:
        if place not in self.doubts:
            self.doubts[place] = f"{self._where(place)}: {problem}"

    def _where(self, place: Place) -> str:
        return f"{row_name(self.index)}, column {quoted(place[0])}"


def _parsed(text: str) -> Any:
    with suppress(ValueError, RecursionError):
        return read_json(text)
    with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        names = ast.literal_eval(text) if len(text) < 100_000 else None
        if isinstance(names, list) and all(isinstance(each, str) for each in names):
            return names
    return None


def _bytes_in(text: str) -> bytes:
    """Undoes what the Parquet reader made of a binary value."""
    if text.startswith(_PARQUET_BYTES):
        with suppress(ValueError):
            return base64.b64decode(text[len(_PARQUET_BYTES) :])
    return text.encode(errors="replace")


def _begins_as_image(text: str) -> bool:
    return text.startswith(_PARQUET_BYTES) and is_image_file(_bytes_in(text[: len(_PARQUET_BYTES) + 16]))
