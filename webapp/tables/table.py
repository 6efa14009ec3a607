"""The result of reading a file, its limits, and the refusals that every format shares."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from rollouts.errors import InvalidInput, TooLarge

MAX_BYTES = 256 * 2**20
MAX_ROWS = 1_000_000
MAX_COLUMNS = 2_000
MAX_DEPTH = 64
# A small file can stand for a great many empty values, each of which takes memory once it is read.
MAX_VALUES = 50_000_000
# Each stored row has all of its text and its columns' names, which a file may hold only once.
MAX_CHARACTERS = 1_000_000_000

Row = dict[str, Any]


@dataclass(frozen=True)
class Table:
    """`columns` is every key of every row, in the order first seen. A JSON row may lack some."""

    columns: list[str]
    rows: list[Row]


def invalid(problem: str) -> InvalidInput:
    return InvalidInput({"file": problem})


def too_large(problem: str) -> TooLarge:
    return TooLarge({"file": problem})


def too_many_bytes(when: str = "") -> TooLarge:
    return too_large(f"the file is larger than the limit of {MAX_BYTES // 2**20} MiB{when}")


def too_deep(place: str) -> TooLarge:
    return too_large(f"{place}: values are nested deeper than the limit of {MAX_DEPTH} levels")


def check_size(rows: int = 0, columns: int = 0, values: int = 0, characters: int = 0) -> None:
    if rows > MAX_ROWS:
        raise too_large(f"the file has more than the limit of {MAX_ROWS:,} rows")
    if columns > MAX_COLUMNS:
        raise too_large(f"the file has more than the limit of {MAX_COLUMNS:,} columns")
    if values > MAX_VALUES:
        raise too_large(f"the file has more than the limit of {MAX_VALUES:,} values")
    if characters > MAX_CHARACTERS:
        raise too_large(
            f"the rows have more than the limit of {MAX_CHARACTERS:,} characters, "
            "with the columns' names counted in each"
        )


def nests_deeper(value: Any, levels: int) -> bool:
    """Without recursion, for which the value may be too deep."""
    level = [value] if isinstance(value, dict | list) else []
    while level and levels:
        levels -= 1
        members = (each.values() if isinstance(each, dict) else each for each in level)
        level = [member for group in members for member in group if isinstance(member, dict | list)]
    return bool(level)


def first_repeated(names: Iterable[str]) -> str | None:
    return next((name for name, count in Counter(names).items() if count > 1), None)


def row_name(index: int) -> str:
    """People count rows from 1, and programs from 0."""
    return f"row {index + 1} (index {index})"


def quoted(text: str) -> str:
    """A piece of the user's file, short and printable enough for a message."""
    return repr(text if len(text) <= 40 else text[:40] + "...")
