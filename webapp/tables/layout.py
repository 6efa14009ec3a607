"""Works out from the first records which delimiter a file uses and which record is its header.

`csv.Sniffer` counts characters, so it takes the commas of a column of prose for delimiters, and it knows
nothing of titles. Where the evidence leaves two readings, this module refuses instead of choosing.
"""

import re
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice

from rollouts.errors import InvalidInput
from webapp.tables.records import Dialect, Record, records
from webapp.tables.table import invalid, quoted

DELIMITERS = ",\t;|"
SAMPLE_RECORDS = 100
SAMPLE_CHARACTERS = 2**22
MAX_TITLE_LINES = 10

NAME = re.compile(r"[^\W\d][\w./()#%-]*( [\w./()#%-]+){0,3}")
SHORT_NAME = re.compile(r"[\w.-]+( [^\W\d]+)?\??|[a-z_]+( [a-z_]+){2,3}")
USUAL_NAMES = {"prompt", "text", "question", "input", "instruction", "problem", "query", "messages"}


@dataclass(frozen=True)
class Layout:
    dialect: Dialect
    titles: int = 0  # Records above the header.


@dataclass(frozen=True)
class Reading:
    """The start of the file as one delimiter splits it."""

    dialect: Dialect
    titles: list[Record]
    header: Record
    rows: list[Record]

    @property
    def agreement(self) -> float:
        """The share of rows that have as many cells as the header, trailing empty ones aside."""
        width = _used_width(self.header)
        fitting = sum(_used_width(row) <= width <= len(row.cells) for row in self.rows)
        return fitting / len(self.rows) if self.rows else 0.0

    @property
    def is_prose(self) -> bool:
        """Whether a space follows every delimiter, as it does in sentences."""
        later_cells = [cell for record in (self.header, *self.rows) for cell in record.cells[1:] if cell]
        return bool(later_cells) and all(cell.startswith(" ") for cell in later_cells)


def find_layout(text: str, suffix: str, declared: str | None) -> Layout:
    delimiters = declared or ("\t,;|" if suffix in (".tsv", ".tab") else DELIMITERS)
    readings = [reading for delimiter in delimiters if (reading := _read(text, delimiter))]
    tables = [reading for reading in readings if not reading.titles or _is_table_below_title(reading)]
    if not tables:
        unsplit = Dialect(_absent_character(text))
        return Layout(unsplit, _titles_above_column(_sample(text, unsplit)))
    # Of equals, `max` takes the first, which is the delimiter that the extension suggests.
    best = max(tables, key=_merit)
    _refuse_two_row_header(best.header, best.rows)
    titles = len(best.titles)
    if all(_used_width(record) == 1 for record in (best.header, *best.rows)):
        titles += _titles_above_column([best.header, *best.rows])
    return Layout(replace(best.dialect, spaced=best.is_prose and bool(best.rows)), titles)


def titles_in_sheet(sample: list[Record]) -> int:
    """How many of a sheet's records are above its header."""
    if len(sample) < 2 or len(sample[0].cells) == 1:
        return _titles_above_column(sample)
    start = 0
    while start < min(MAX_TITLE_LINES, len(sample) - 1) and _is_title(sample[start], sample[start + 1 :]):
        start += 1
    # Notes such as "Exported | 1 May" are narrower than the header, and a blank row follows them.
    for at, record in enumerate(sample[start + 1 : MAX_TITLE_LINES + 1], start + 1):
        is_widest = all(len(note.filled) < len(record.filled) for note in sample[:at])
        if record.after_blank and is_widest and _has_names(record):
            start = at
            break
    title = sample[0].filled[0].strip()
    if start and not sample[start].after_blank and title.lower() in USUAL_NAMES:
        raise invalid(
            f"line {sample[0].line}: {quoted(title)} could be a title or the header. "
            "Remove it if it is a title, and otherwise name every column"
        )
    _refuse_two_row_header(sample[start], sample[start + 1 :])
    return start


def _merit(reading: Reading) -> tuple[bool, int, int, float]:
    names = sum(bool(NAME.fullmatch(cell.strip())) for cell in reading.header.cells)
    return reading.agreement > 0.5, -len(reading.titles), names, reading.agreement


def _read(text: str, delimiter: str) -> Reading | None:
    """None if no record near the top has this delimiter."""
    dialect = Dialect(delimiter)
    sample = _sample(text, dialect)
    if not any(len(record.cells) > 1 for record in sample[: MAX_TITLE_LINES + 1]):
        return None
    start = 0
    while start < min(MAX_TITLE_LINES, len(sample) - 1) and _is_title(sample[start], sample[start + 1 :]):
        start += 1
    if len(sample[start].cells) == 1:
        return None
    return Reading(dialect, sample[:start], sample[start], sample[start + 1 :])


def _sample(text: str, dialect: Dialect) -> list[Record]:
    sample: list[Record] = []
    # A wrong delimiter often trips over quotes. If it is the right one, reading the rows reports that.
    with suppress(InvalidInput):
        sample.extend(islice(records(text[:SAMPLE_CHARACTERS], dialect), SAMPLE_RECORDS))
    return sample


def _is_title(record: Record, below: list[Record]) -> bool:
    if len(record.cells) == 1 or (_is_comment(record) and not _fits_as_header(record, below)):
        return True
    if len(record.filled) == 1:
        # A spreadsheet pads its title with empty cells, but `,text` is a header that follows an index.
        position = record.cells.index(record.filled[0])
        is_leftmost = not any(cell.strip() for row in below for cell in row.cells[:position])
        return is_leftmost and sum(len(row.filled) > 1 for row in below) > len(below) / 2
    # A title may hold the delimiter ("Exported May 1, 2024"), if a blank row parts it from the table.
    gap = next((index for index, row in enumerate(below[:MAX_TITLE_LINES]) if row.after_blank), None)
    if gap is None or not _has_names(below[gap]):
        return False
    first, second = record.cells[:2]
    is_sentence = " " in first.strip() and second.startswith(" ")
    return first.endswith(":") or (is_sentence and (len(below[gap].filled) > 2 or not _has_names(record)))


def _is_table_below_title(reading: Reading) -> bool:
    """False if the supposed title is the header of a single column whose text holds the delimiter."""
    first, header = reading.titles[0], reading.header
    title = first.filled[0].strip()
    could_be_header = len(first.filled) == 1 and bool(SHORT_NAME.fullmatch(title))
    is_padded = len(first.cells) > 1
    is_set_off = any(record.after_blank for record in (*reading.titles[1:], header))
    if is_set_off and not could_be_header and _has_names(header):
        return True
    if not is_padded:
        if title.lower() in USUAL_NAMES:
            return False
        if reading.is_prose and (could_be_header or reading.agreement < 1 or not _has_names(header)):
            return False
        mostly_split = sum(len(row.cells) > 1 for row in reading.rows) > len(reading.rows) / 2
        if not mostly_split or (could_be_header and not _has_names(header)):
            return False
    if (is_set_off or not could_be_header) and not reading.is_prose:
        return True
    raise invalid(
        f"line {first.line}: {quoted(title)} could be a title or the header, since line {header.line} has "
        f"{len(header.cells)} cells. Remove it if it is a title. Otherwise name every column, and put "
        f"quotes around cells that hold {reading.dialect.delimiter!r}"
    )


def _titles_above_column(sample: list[Record]) -> int:
    """With one column, every record has the same shape, so only a header's looks set it apart."""
    for count, record in enumerate(sample[: min(MAX_TITLE_LINES + 1, len(sample) - 1)]):
        cell = record.cells[0].strip()
        if " " in cell:
            continue
        if all(map(_is_comment, sample[:count])) or cell.lower() in USUAL_NAMES:
            return count
        if record.after_blank and not sample[count + 1].after_blank and NAME.fullmatch(cell):
            raise invalid(
                f"line {sample[0].line}: {quoted(sample[0].cells[0])} could be a title or the header. "
                f"Remove it if it is a title, and otherwise the blank row above line {record.line}"
            )
        break
    return 0


def _refuse_two_row_header(header: Record, rows: list[Record]) -> None:
    """Merged cells that group the columns leave gaps in the first row, and the real names in the second."""
    if len(rows) < 2 or all(map(str.strip, header.cells[1 : _used_width(header)])):
        return
    second = rows[0]
    if _has_names(second) and len(second.filled) > len(header.filled):
        raise invalid(
            f"line {header.line}: the header has gaps, and line {second.line} looks like a header too. "
            "Keep one header row that names every column"
        )


def _is_comment(record: Record) -> bool:
    return record.cells[0].startswith("# ")


def _fits_as_header(record: Record, below: list[Record]) -> bool:
    """`# of turns,label` is a header and not a comment."""
    return len(record.filled) == len(below[0].filled) > 1 and not record.cells[1].startswith(" ")


def _has_names(record: Record) -> bool:
    return len(record.filled) > 1 and all(NAME.fullmatch(cell.strip()) for cell in record.filled)


def _used_width(record: Record) -> int:
    return max(position for position, cell in enumerate(record.cells, 1) if cell.strip())


def _absent_character(text: str) -> str:
    """A delimiter that splits nothing, so that a single column still has its quotes understood."""
    present = set(text) if "\x1f" in text else set()
    return next(chr(code) for code in (0x1F, *range(0xE000, 0x110000)) if chr(code) not in present)
