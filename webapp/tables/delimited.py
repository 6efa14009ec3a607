"""CSV, TSV and their relatives. Every cell stays a string."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice

from rollouts.errors import InvalidInput, TooLarge
from webapp.tables.layout import Layout, find_layout
from webapp.tables.records import Record, records
from webapp.tables.table import Table, check_size, first_repeated, invalid, quoted

EXCEL_HINT = re.compile(r'"?sep=([^\r\n"])"?[,;\t]*(?=[\r\n])', re.IGNORECASE)
MARKDOWN_RULE = re.compile(r" *:?-{3,}:? *")
# Rows that a report has and that are no tasks. They are refused and not dropped, in case one is a task.
UNIT = re.compile(r"-+|[(\[][^\W\d]{1,12}[)\]]|[(\[]?[%$€£][)\]]?")
TOTAL = re.compile(r"((grand )?totals?|sum):?", re.IGNORECASE)


def read_delimited(text: str, suffix: str) -> Table:
    if hint := EXCEL_HINT.match(text):
        text = text[hint.end() :]  # Its line end stays, so that line numbers hold.
    layout = find_layout(text, suffix, declared=hint[1] if hint else None)
    try:
        return _read(text, layout)
    except TooLarge:
        raise
    except InvalidInput:
        # Many programs write TSV with no quoting at all. A doubled quote shows that this one did not.
        if layout.dialect.delimiter == "\t" and '""' not in text:
            with suppress(InvalidInput):
                return _read(text, replace(layout, dialect=replace(layout.dialect, quotes=False)))
        raise


def _read(text: str, layout: Layout) -> Table:
    check_size(values=text.count(layout.dialect.delimiter))  # Before one endless row fills the memory.
    return table_of(islice(records(text, layout.dialect), layout.titles, None), layout.dialect.delimiter)


def table_of(remaining: Iterator[Record], delimiter: str) -> Table:
    """The first record is the header. A sheet has no `delimiter`."""
    header = next(remaining, None)
    if header is None:
        return Table([], [])
    names = _names(header)
    rows: list[list[str]] = []
    widest = len(header.cells)
    for record in remaining:
        if not rows:
            if delimiter == "|" and all(map(MARKDOWN_RULE.fullmatch, record.filled)):
                raise invalid(f"line {record.line}: this is a Markdown table. Save it as CSV")
            _refuse_units(record)
            widest = max(widest, len(record.cells))  # Some programs end each row with a delimiter.
        if len(record.cells) != len(names):
            _check_width(record, names, widest, delimiter)
        if record.cells == header.cells and len(names) > 1:
            raise invalid(f"line {record.line}: the header appears again. Remove this line")
        rows.append(record.cells[: len(names)])
        check_size(rows=len(rows), values=len(rows) * len(names))
    if rows:
        _refuse_totals(record, rows)
    columns = _columns(names, rows)
    check_size(characters=len(rows) * sum(map(len, columns)))
    return Table(list(columns), [{name: row[position] for name, position in columns.items()} for row in rows])


def _names(header: Record) -> list[str]:
    """The header's cells, up to the last that is not empty."""
    check_size(columns=len(header.filled))
    names = [cell.strip().strip("\ufeff\u200b") for cell in header.cells]
    while names and not names[-1]:
        names.pop()
    check_size(columns=len(names))
    if repeated := first_repeated(filter(None, names)):
        raise invalid(f"line {header.line}: two columns are named {quoted(repeated)}. Rename one of them")
    return names


def _check_width(record: Record, names: list[str], widest: int, delimiter: str) -> None:
    found = len(record.cells)
    counts = f"line {record.line}: the header has {len(names)} columns, but this row has {found}"
    if found < len(names):
        raise invalid(f"{counts}, so {quoted(names[found])} is missing")
    extra = next((cell for cell in record.cells[len(names) :] if cell.strip()), "")
    if extra or found > widest:
        if not delimiter:
            raise invalid(f"line {record.line}: {quoted(extra)} is in a column without a name. Give it one")
        raise invalid(
            f"{counts}, so {quoted(extra)} belongs to none. "
            f"Name every column, and put quotes around cells that hold {delimiter!r}"
        )


def _columns(names: list[str], rows: list[list[str]]) -> dict[str, int]:
    """Each column's position. One without a name is dropped if it is empty, else named by its number."""
    columns = {}
    for position, name in enumerate(names):
        if not name and any(row[position].strip() for row in rows):
            name = f"column_{position + 1}"
            while name in names:
                name += "_"
        if name:
            columns[name] = position
    return columns


def _refuse_units(first: Record) -> None:
    """Text has no unit, so such a row has gaps."""
    if len(first.filled) < len(first.cells) and all(UNIT.fullmatch(cell.strip()) for cell in first.filled):
        raise invalid(f"line {first.line}: this looks like a row of units and not a task. Remove this line")


def _refuse_totals(last: Record, rows: list[list[str]]) -> None:
    """The word alone could be a task, so a number beside it must be the sum of its column."""
    if len(rows) < 3 or not TOTAL.fullmatch(last.filled[0].strip()):
        return
    for position, cell in enumerate(rows[-1]):
        total = _number(cell)
        if total and math.isclose(total, sum(_number(row[position]) for row in rows[:-1]), rel_tol=1e-3):
            raise invalid(f"line {last.line}: this is a row of totals and not a task. Remove this line")


def _number(cell: str) -> float:
    try:
        return float(cell.replace(",", ""))
    except ValueError:
        return 0
