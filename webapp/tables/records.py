"""Splits delimited text into records that know their line."""

import csv
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from webapp.tables.table import MAX_BYTES, MAX_ROWS, invalid, too_large

# Not `splitlines`, which also breaks at form feeds and Unicode separators.
LINE = re.compile(r"[^\r\n]+(?:\r\n?|\n)?|\r\n?|\n")
MAX_BLANK_ROWS = 2 * MAX_ROWS

# The setting is global to the process, and its default of 128 KiB is less than a long prompt.
csv.field_size_limit(max(csv.field_size_limit(), MAX_BYTES))


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    quotes: bool = True
    spaced: bool = False  # A space follows every delimiter, and is no part of the cell.


class Record(NamedTuple):
    line: int
    cells: list[str]
    after_blank: bool

    @property
    def filled(self) -> list[str]:
        return [cell for cell in self.cells if cell.strip()]


def records(text: str, dialect: Dialect) -> Iterator[Record]:
    """The records that are not blank."""
    reader = csv.reader(
        (line[0] for line in LINE.finditer(text)),
        delimiter=dialect.delimiter,
        quoting=csv.QUOTE_MINIMAL if dialect.quotes else csv.QUOTE_NONE,
        skipinitialspace=dialect.spaced,
        strict=True,
    )
    line, blanks, after_blank = 1, 0, False
    try:
        for cells in reader:
            if any(map(str.strip, cells)):
                yield Record(line, cells, after_blank)
                after_blank = False
            else:
                blanks, after_blank = blanks + 1, True
                if blanks > MAX_BLANK_ROWS:
                    raise too_large(f"the file has more than the limit of {MAX_BLANK_ROWS:,} blank rows")
            line = reader.line_num + 1
    except csv.Error as error:
        cause = "is never closed" if "end of data" in str(error) else "has text after its closing quote"
        raise invalid(
            f'line {line}: a cell that starts with a quote {cause}. Write a quote inside a cell as ""'
        ) from None
