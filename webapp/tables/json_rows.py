"""JSON Lines, a JSON list of objects, or an object that holds one such list.

Rows are decoded one at a time, so that errors have a line and a limit stops the reading at once.
"""

import json
import math
import re
from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

from webapp.tables.decoding import line_at
from webapp.tables.table import (
    MAX_DEPTH,
    Row,
    Table,
    check_size,
    first_repeated,
    invalid,
    nests_deeper,
    quoted,
    too_deep,
)

# Files that were joined end to end keep their byte-order marks.
SPACE = re.compile(r"[\s\ufeff]*")
KINDS = {list: "a list", str: "text", bool: "true or false", type(None): "null"}


class RepeatedKey(Exception):
    """JSON allows it, but one of the two values would be lost."""


def _object(pairs: list[tuple[str, Any]]) -> Row:
    result = dict(pairs)
    if len(result) < len(pairs):
        raise RepeatedKey(first_repeated(key for key, _ in pairs))
    return result


def _finite(literal: str) -> float | None:
    number = float(literal)
    return number if math.isfinite(number) else None


DECODER = json.JSONDecoder(
    object_pairs_hook=_object, parse_float=_finite, parse_constant=_finite, strict=False
)


class Cursor:
    def __init__(self, text: str) -> None:
        self.text = text
        self._move_to(0)

    @property
    def at_end(self) -> bool:
        return self.position == len(self.text)

    def place(self, position: int | None = None) -> str:
        return f"line {line_at(self.text, self.position if position is None else position)}"

    def take(self, punctuation: str) -> bool:
        found = self.text.startswith(punctuation, self.position)
        if found:
            self._move_to(self.position + 1)
        return found

    def value(self) -> Any:
        try:
            value, end = DECODER.raw_decode(self.text, self.position)
        except json.JSONDecodeError as error:
            # An unfinished row fails only on the next line, so both places are given.
            found = self.text[error.pos : error.pos + 20]
            where = f"{quoted(found)} on {self.place(error.pos)}" if found else "the end of the file"
            cause = error.msg.removesuffix(" at").lower()
            raise invalid(f"{self.place()}: this is not valid JSON: {cause} at {where}") from None
        except RepeatedKey as error:
            raise invalid(f"{self.place()}: an object has the key {quoted(str(error))} twice") from None
        except ValueError:
            raise invalid(f"{self.place()}: a number has too many digits. Put it in quotes") from None
        except RecursionError:
            raise too_deep(self.place()) from None
        self._move_to(end)
        return value

    def row(self) -> Row:
        start = self.position
        row = self.value()
        if not isinstance(row, dict):
            kind = KINDS.get(type(row), "a number")
            raise invalid(f'{self.place(start)}: a row must be an object like {{"text": "..."}}, not {kind}')
        brackets = self.text.count("{", start, self.position) + self.text.count("[", start, self.position)
        for field, value in row.items() if brackets > MAX_DEPTH else ():
            if nests_deeper(value, MAX_DEPTH - 1):  # The row is the first level.
                raise too_deep(f"{self.place(start)}, field {quoted(field)}")
        return row

    def _move_to(self, position: int) -> None:
        space = SPACE.match(self.text, position)
        self.position = space.end() if space else position


def read_json(text: str, named_lines: bool) -> Table:
    """`named_lines`: the extension says JSON Lines, so a file of one line is one row, whatever it holds."""
    # Before one endless row fills the memory.
    check_size(values=max(text.count(","), text.count("[") + text.count("{")))
    cursor = Cursor(text)
    if cursor.take("["):
        return _collect(_list_items(cursor))
    first = cursor.row()
    if cursor.at_end and not (named_lines and line_at(text.strip()) == 1):
        return _collect(_unwrap(first))
    return _collect(chain([first], _following_rows(cursor)))


def _following_rows(cursor: Cursor) -> Iterator[Row]:
    while True:
        cursor.take(",")  # Lines copied out of a list keep their commas.
        if cursor.at_end:
            return
        yield cursor.row()


def _list_items(cursor: Cursor) -> Iterator[Row]:
    while not cursor.take("]"):
        yield cursor.row()
        if not cursor.take(",") and not cursor.text.startswith("]", cursor.position):
            cause = "the file ends before its list does" if cursor.at_end else "expected ',' or ']'"
            raise invalid(f"{cursor.place()}: this is not valid JSON: {cause}")
    if not cursor.at_end:
        raise invalid(f"{cursor.place()}: more follows the list. Write one list, or one object on each line")


def _unwrap(document: Row) -> list[Row]:
    """The rows of a file that is a single object."""
    lists = {key: value for key, value in document.items() if _holds_objects(value)}
    if lists and all(map(_is_conversation, lists.values())):
        return [document]
    if len(lists) > 1:
        raise invalid(f"the file holds several lists ({', '.join(map(quoted, list(lists)[:5]))}). Keep one")
    for key, items in lists.items():
        for number, item in enumerate(items, 1):
            if not isinstance(item, dict):
                raise invalid(f"item {number} of {quoted(key)}: a row must be an object")
        return list(items)
    if document and all(isinstance(value, list | dict) for value in document.values()):
        raise invalid(
            "the file is one object with no list of rows in it. Write a list with an object for each row "
            "(in pandas, orient='records')"
        )
    return [document]


def _holds_objects(value: Any) -> bool:
    return isinstance(value, list) and any(isinstance(item, dict) for item in value)


def _is_conversation(items: list[Any]) -> bool:
    return all(isinstance(item, dict) and "role" in item and "content" in item for item in items)


def _collect(source: Iterable[Row]) -> Table:
    rows: list[Row] = []
    columns: Row = {}
    for row in source:
        rows.append(row)
        columns.update(row)  # Only the keys matter, and they keep their first position.
        check_size(rows=len(rows), columns=len(columns))
    return Table(list(columns), rows)
