"""Rows that a report has and that are no tasks. They are refused and not dropped, in case one is a task."""

import math
import re

from webapp.tables.records import Record
from webapp.tables.table import invalid

UNIT = re.compile(r"-+|[(\[][^\W\d]{1,12}[)\]]|[(\[]?[%$€£][)\]]?")
TOTAL = re.compile(r"((grand )?totals?|sum):?", re.IGNORECASE)


def refuse_units(first: Record) -> None:
    """Text has no unit, so such a row has gaps."""
    if len(first.filled) < len(first.cells) and all(UNIT.fullmatch(cell.strip()) for cell in first.filled):
        raise invalid(f"line {first.line}: this looks like a row of units and not a task. Remove this line")


def refuse_totals(last: Record, rows: list[list[str]]) -> None:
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
