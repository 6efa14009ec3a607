import datetime
import io
import random
import zipfile

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from openpyxl import Workbook

from rollouts.errors import InvalidInput, TooLarge
from webapp.tables import read_table, workbook

TABLE = [["text", "label"], ["Where is it, then?", "delivery"], ["Café\nrefund", None], ["PIN", "pin"]]
ROWS = [{"text": text, "label": label or ""} for text, label in TABLE[1:]]
NOTES = [["Exported from the desk"], ["Do not share"]]
SHEET_XML = "xl/worksheets/sheet1.xml"


def saved(rows=TABLE, change=lambda sheet: None, **others):
    book = Workbook()
    for sheet, content in [
        (book.active, rows),
        *((book.create_sheet(name), each) for name, each in others.items()),
    ]:
        for row in content:
            sheet.append(row)
    change(book.active)
    book.save(file := io.BytesIO())
    return file.getvalue()


def edited(content, old, new):
    """For what other programs write, and openpyxl does not."""
    with zipfile.ZipFile(io.BytesIO(content)) as source, zipfile.ZipFile(file := io.BytesIO(), "w") as copy:
        assert old in source.read(SHEET_XML)
        for name in source.namelist():
            copy.writestr(
                name, source.read(name).replace(old, new) if name == SHEET_XML else source.read(name)
            )
    return file.getvalue()


def read(content, sheet=""):
    return read_table(io.BytesIO(content), "tasks.xlsx", sheet).rows


def refusal(content, sheet=""):
    with pytest.raises(InvalidInput) as caught:
        read(content, sheet)
    return str(caught.value)


FORMS = {
    "plain": saved(),
    "title": saved([["Tickets of May"], *TABLE], lambda sheet: sheet.merge_cells("A1:B1")),
    "title and gap": saved([["Tickets"], ["Exported:", datetime.date(2024, 5, 1)], [], *TABLE]),
    "margins": saved([[], *([None, None, *row] for row in TABLE)]),
    "blank rows": saved([TABLE[0], [], TABLE[1], [" "], *TABLE[2:]]),
    "spaces in header": saved([[" text", "label\xa0"], *TABLE[1:]]),
    "notes beside": saved(Notes=NOTES, Empty=[]),
    "notes first": saved(NOTES, Tasks=TABLE),
    "hidden sheet": saved(
        TABLE, lambda sheet: setattr(sheet.parent["Old"], "sheet_state", "hidden"), Old=TABLE[:2]
    ),
    "wrong dimensions": edited(saved(), b'ref="A1:B4"', b'ref="A1:A1"'),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_saved_form_gives_the_same_rows(form):
    assert read(FORMS[form]) == ROWS


def test_one_of_several_tables_must_be_named(api):
    content = saved(TABLE, Test=[["prompt"], ["Say hi"]])
    assert refusal(content) == "sheet: the workbook has the sheets 'Sheet', 'Test'. Name one of them"
    assert "no sheet 'Tests'. Its sheets are 'Sheet', 'Test'" in refusal(content, "Tests")
    assert api.upload(content, "a.xlsx", sheet="test").json()["columns"] == ["prompt"]
    assert list(api.upload(b"a,b\n1,2\n", sheet="Test").json()) == ["sheet"]


@pytest.mark.parametrize(
    ("value", "number_format", "text"),
    [
        (42, "General", "42"),
        (42.0, "0.00", "42"),
        (0.1 + 0.2, "General", "0.3"),
        (-1.5e-7, "General", "-0.00000015"),
        (1e21, "General", "1000000000000000000000"),
        (7, "000", "007"),
        (0.25, "0%", "0.25"),
        (True, "General", "TRUE"),
        ("a_x000D_\nb", "@", "a\nb"),
        (datetime.date(2024, 2, 29), "dd/mm/yyyy", "2024-02-29"),
        (datetime.datetime(2024, 2, 29), "yyyy-mm-dd hh:mm", "2024-02-29T00:00:00"),
        (datetime.time(9, 30), "h:mm", "09:30:00"),
        (datetime.timedelta(hours=26, seconds=5), "[h]:mm:ss", "26:00:05"),
    ],
)
def test_cells_become_text(value, number_format, text):
    content = saved(
        [["a", "b"], ["x", value]], lambda sheet: setattr(sheet["B2"], "number_format", number_format)
    )
    assert read(content) == [{"a": "x", "b": text}]


def test_a_formula_gives_its_saved_value():
    content = saved([["a", "b"], ["x", "=1+2"]])
    assert "sheet 'Sheet', cell B2: the formula has no saved value" in refusal(content)
    assert read(edited(content, b"</f><v />", b"</f><v>3</v>")) == [{"a": "x", "b": "3"}]
    assert read(edited(content, b'<c r="B2">', b'<c r="B2" t="str">')) == [{"a": "x", "b": ""}]


def test_a_merged_label_holds_for_each_of_its_rows():
    rows = [["text", "label"], ["a", "pin"], ["b"], ["c"], ["d"]]
    content = saved(rows, lambda sheet: sheet.merge_cells("B2:B4"))
    assert [row["label"] for row in read(content)] == ["pin", "pin", "pin", ""]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (saved([*TABLE, ["x", "#DIV/0!"]]), "sheet 'Sheet', cell B5: it holds the error #DIV/0!"),
        (saved([*TABLE, ["x", "y", "stray"]]), "row 5: 'stray' is in a column without a name"),
        (saved([[], ["a", "a"], [1, 2]]), "row 2: two columns are named 'a'"),
        (saved([["text"], ["hi", "a"], ["bye", "b"]]), "row 1: 'text' could be a title or the header"),
        (saved([["a", "n"], ["x", 1], ["y", 2.5], ["Total", 3.5]]), "row 4: this is a row of totals"),
        (saved([]), "empty"),
        (saved(TABLE[:1]), "no rows"),
        (saved()[:-200], "damaged or cut short"),
        (edited(saved(), b'<row r="4"', b'<row r="4000000000"'), "more rows than a sheet can"),
        (edited(saved(), b"<worksheet", b'<!DOCTYPE a [<!ENTITY b "c">]><worksheet'), "damaged"),
        (b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1", "an old Excel workbook (.xls)"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_name_the_cause(content, expected):
    assert expected in refusal(content)


def test_text_that_many_cells_share_counts_each_time(monkeypatch):
    monkeypatch.setattr("webapp.tables.table.MAX_CHARACTERS", 10_000)
    rows = [["text", "n"], ["x" * 1000, 0], *([None, n] for n in range(1, 20))]
    assert "10,000 characters" in refusal(saved(rows, lambda sheet: sheet.merge_cells("A2:A21")))


def test_one_that_unpacks_past_the_limit_is_refused_unread():
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr(SHEET_XML, bytes(workbook.MAX_UNPACKED_BYTES + 1))
    with pytest.raises(TooLarge, match="100 MiB once unpacked"):
        read(file.getvalue())


@settings(max_examples=40)
@given(st.integers(0, len(FORMS["plain"]) - 1), st.integers(1, 30))
def test_a_damaged_workbook_is_read_rightly_or_refused(position, count):
    content = bytearray(FORMS["plain"])
    content[position : position + count] = random.Random(position).randbytes(count)
    try:
        rows = read(bytes(content))
    except InvalidInput as error:
        assert error.problems["file"]
    else:
        assert rows == ROWS
