"""One sheet of an Excel workbook. Every cell becomes text, so the sheet gives the rows that its CSV would."""

import datetime
import io
import re
import warnings
import zipfile
from collections.abc import Iterator
from decimal import Decimal
from itertools import islice, repeat
from typing import Any

from openpyxl import load_workbook
from openpyxl.utils import get_column_letter, range_boundaries
from openpyxl.utils.escape import unescape

from rollouts.errors import InvalidInput
from webapp.tables.delimited import table_of
from webapp.tables.layout import SAMPLE_RECORDS, titles_in_sheet
from webapp.tables.records import Record
from webapp.tables.table import Table, check_size, invalid, quoted, too_large

# Below the limit of other formats, since a sheet's XML is read at only a few MiB a second.
MAX_UNPACKED_BYTES = 100 * 2**20
MAX_NOTE_LINES = 20
LAST_ROW = 1_048_576
FORMULA = re.compile(rb"<(\w+:)?f[\s>/]")
MERGED = re.compile(rb"""mergeCell\s+ref=["']([A-Z]+\d+:[A-Z]+\d+)""")


def read_workbook(content: bytes, sheet_name: str) -> Table:
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # About styles and extensions, which hold no data.
            _check_archive(content)
            sheet = _choose(_open(content, values=True), sheet_name)
            return _read_sheet(content, sheet)
    except InvalidInput:
        raise
    except Exception as error:  # openpyxl has no error of its own for a damaged file.
        raise invalid(f"the workbook is damaged or cut short: {str(error)[:200]}") from None


def _check_archive(content: bytes) -> None:
    """The stated sizes can be trusted, because `zipfile` reads no further than they say."""
    with zipfile.ZipFile(io.BytesIO(content)) as archive:
        if sum(member.file_size for member in archive.infolist()) > MAX_UNPACKED_BYTES:
            raise too_large(
                f"the workbook is larger than the limit of {MAX_UNPACKED_BYTES // 2**20} MiB once unpacked. "
                "Save the sheet as CSV UTF-8"
            )
        names = archive.namelist()
    if "xl/workbook.bin" in names:
        raise invalid("the file is a binary Excel workbook (.xlsb). Save it as .xlsx")
    if not any(name.startswith("xl/") for name in names):
        raise invalid("the file is a document, not a workbook. Upload a table")


def _open(content: bytes, *, values: bool) -> Any:
    return load_workbook(io.BytesIO(content), read_only=True, data_only=values, keep_links=False)


def _choose(workbook: Any, name: str) -> Any:
    sheets = workbook.worksheets
    if name:
        named = [each for each in sheets if each.title.strip().casefold() == name.strip().casefold()]
        if not named:
            problem = f"the workbook has no sheet {quoted(name)}. Its sheets are {_titles(sheets)}"
            raise InvalidInput({"sheet": problem})
        return named[0]
    used = [sheet for sheet in sheets if _has_values(sheet)]
    visible = [sheet for sheet in used if sheet.sheet_state == "visible"] or used
    candidates = [sheet for sheet in visible if not _is_note(sheet)] or visible
    if not candidates:
        raise invalid("the workbook is empty")
    if len(candidates) > 1:
        raise InvalidInput({"sheet": f"the workbook has the sheets {_titles(candidates)}. Name one of them"})
    return candidates[0]


def _titles(sheets: list[Any]) -> str:
    return ", ".join(quoted(sheet.title) for sheet in sheets[:30])


def _has_values(sheet: Any) -> bool:
    return any(cell.value is not None for _, row in _rows(sheet) for cell in row)


def _is_note(sheet: Any) -> bool:
    """A few lines in one column, the first of which is a sentence and no header."""
    filled = (str(cell.value) for _, row in _rows(sheet) for cell in row if cell.value is not None)
    texts = list(islice(filled, MAX_NOTE_LINES + 1))
    is_narrow = len(texts) <= MAX_NOTE_LINES and not any(
        sum(cell.value is not None for cell in row) > 1 for _, row in _rows(sheet)
    )
    return is_narrow and len(texts[0].split()) > 2


def _rows(sheet: Any) -> Iterator[tuple[int, tuple[Any, ...]]]:
    sheet.reset_dimensions()  # Many programs state them wrongly.
    cells = 0
    for number, row in enumerate(sheet.iter_rows(), 1):
        if number > LAST_ROW:
            raise ValueError("it has more rows than a sheet can")
        check_size(values=(cells := cells + len(row)))
        yield number, row


def _read_sheet(content: bytes, sheet: Any) -> Table:
    try:
        found = _aligned(list(_records(content, sheet)))
        return table_of(iter(found[titles_in_sheet(found[:SAMPLE_RECORDS]) :]), delimiter="")
    except InvalidInput as error:
        problem = re.sub(r"\bline (?=\d)", "row ", error.problems["file"]).replace("this line", "this row")
        raise type(error)({"file": f"sheet {quoted(sheet.title)}, {problem}"}) from None


def _records(content: bytes, sheet: Any) -> Iterator[Record]:
    """The rows that are not blank."""
    with sheet._get_source() as source:  # A sheet that is streamed tells of neither merges nor formulas.
        xml = source.read()
    merged_until = _merged_down(xml)
    # A cell gives either its value or its formula, so the sheet is read twice if it has any.
    formulas = _rows(_open(content, values=False)[sheet.title]) if FORMULA.search(xml) else repeat((0, ()))
    carried: dict[int, tuple[int, str]] = {}
    after_blank, characters = False, 0
    for (number, row), (_, written) in zip(_rows(sheet), formulas, strict=False):
        for cell, formula in zip(row, written, strict=False):
            if formula.data_type == "f" and cell.value is None and cell.data_type != "str":
                raise invalid(
                    f"{_place(formula)}: the formula has no saved value. "
                    "Open the workbook in a spreadsheet program and save it again"
                )
        cells = [_text(cell) for cell in row]
        while cells and not cells[-1].strip():
            cells.pop()
        if not cells:
            after_blank = True
            continue
        check_size(columns=len(cells))
        carried = {column: kept for column, kept in carried.items() if kept[0] >= number}
        for column, (_, text) in carried.items():
            cells += [""] * (column + 1 - len(cells))
            cells[column] = text
        for column, last in merged_until.get(number, {}).items():
            if column < len(cells):
                carried[column] = last, cells[column]
        check_size(characters=(characters := characters + sum(map(len, cells))))
        yield Record(number, cells, after_blank)
        after_blank = False


def _merged_down(xml: bytes) -> dict[int, dict[int, int]]:
    """The last row of each merged cell, by its first row and its column. Its value holds for all of them."""
    merged: dict[int, dict[int, int]] = {}
    for reference in MERGED.findall(xml):
        left, top, _, bottom = (bound or 0 for bound in range_boundaries(reference.decode()))
        merged.setdefault(top, {})[left - 1] = bottom
    return merged


def _aligned(found: list[Record]) -> list[Record]:
    """All of one width, and without the empty columns on the left."""
    width = max((len(record.cells) for record in found), default=0)
    check_size(rows=len(found) - SAMPLE_RECORDS, values=width * len(found))
    margin = min((record.cells.index(record.filled[0]) for record in found), default=0)
    return [each._replace(cells=(each.cells + [""] * width)[margin:width]) for each in found]


def _place(cell: Any) -> str:
    return f"cell {get_column_letter(cell.column)}{cell.row}"


def _text(cell: Any) -> str:
    match value := cell.value:
        case None:
            return ""
        case str() if cell.data_type == "e":
            raise invalid(f"{_place(cell)}: it holds the error {value}. Correct it or clear it")
        case str():
            return unescape(value).replace("\r\n", "\n")
        case bool():
            return str(value).upper()
        case int() | float():
            return _number_text(value, cell.number_format)
        case datetime.datetime() if value.time() == datetime.time() and "h" not in cell.number_format.lower():
            return value.date().isoformat()
        case datetime.date() | datetime.time():
            return value.isoformat()
        case datetime.timedelta():
            minutes, seconds = divmod(round(abs(value.total_seconds())), 60)
            return f"{'-' * (value.days < 0)}{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    return str(value)


def _number_text(value: float, number_format: str) -> str:
    """Excel keeps 15 digits. Of its formats only leading zeros count, since those belong to a code."""
    text = str(value) if isinstance(value, int) else format(Decimal(f"{value:.15g}"), "f")
    return text.zfill(len(number_format)) if text.isdecimal() and set(number_format) == {"0"} else text
