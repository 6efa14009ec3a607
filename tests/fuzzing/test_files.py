"""Damaged files are read or refused with a reason. Nothing else may happen."""

import datetime
import io
import json
import zipfile
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollouts.errors import CoppiceError, InvalidInput
from tests.fuzzing.effort import deadline, examples
from tests.fuzzing.mutations import mutated
from tests.webapp.tables.test_workbooks import TABLE, saved
from webapp.fields import ExactJSONField
from webapp.launching.run_files import read_run_file
from webapp.run_files.run_file import load_run_file
from webapp.tables import read_table

pytestmark = [pytest.mark.full, deadline]

ROWS = [
    {"text": f'Café "{n}",\nthen', "n": n / 3, "messages": [{"role": "user", "content": "hi"}]}
    for n in range(6)
]
CSV = 'Tickets of May\n\ntext,label,count\n"Where is it, ""then""?",late,1\n"Café\nrefund",,2\nPIN,pin,3\n'
TEXTS = {
    "csv": [CSV, f"sep=;\n{CSV.replace(',', ';')}", CSV.replace("\n", "\r\n") + "Total,,6\r\n"],
    "tsv": [CSV.replace(",", "\t"), 'a\tb\n5" nail\t2\n'],
    "json": [json.dumps(ROWS, indent=1), json.dumps({"data": ROWS}, ensure_ascii=False)],
    "jsonl": ["\n".join(map(json.dumps, ROWS))],
}
SYNTAX = [
    *"\"',;|\t\r\n\0\\{}[]: -#",
    "\ufeff",
    "\\ud800",
    "NaN",
    "1e999",
    "9" * 5000,
    "²",
    "sep=",
    "Total",
    "(kg)",
]
NOISE = st.sampled_from([each.encode() for each in SYNTAX]) | st.binary(min_size=1, max_size=4)
XML = [
    "-1",
    "0",
    "99999999",
    "1e999",
    "nan",
    "XFD",
    "A0",
    ' t="e"',
    ' t="s"',
    ' s="9"',
    "<f>1</f>",
    "_xD800_",
    "&#0;",
]
YAML = [
    *SYNTAX,
    "&a ",
    "*a",
    "<<: ",
    "? ",
    "|",
    "---\n",
    "- ",
    "  ",
    "~",
    "{}",
    "[]",
    "null",
    "0x",
    "1_",
    "${X}",
]
YAML += [
    f"!!{tag} "
    for tag in ("int", "float", "bool", "binary", "set", "timestamp", "omap", "pairs", "map", "str")
]
EXAMPLES = Path(__file__).parents[2] / "examples"
RUN_FILES = [
    "name: r\nenvironments:\n  - {environment: 1, weight: 2}\nconfig: &c\n  model: m\n  loss: {name: dppo}\n",
    "kind: evaluation\ncheckpoint: 1\npriority: 2\nenvironment: 1\nconfig: {model: m, eval: {samples: 2}}\n",
    *((EXAMPLES / name / "run.yaml").read_text() for name in ("single_turn", "tools", "command")),
]


def read_or_refused(content, filename):
    try:
        table = read_table(io.BytesIO(content), filename)
    except InvalidInput as error:
        assert all(error.problems.values())
    else:
        assert table.rows and {key for row in table.rows for key in row} == set(table.columns)
        assert json.loads(ExactJSONField().get_prep_value(table.rows))


@pytest.mark.parametrize("suffix", TEXTS)
@examples(400)
@given(data=st.data())
def test_text_files(suffix, data):
    encodings = st.sampled_from(["utf-8", "utf-8", "utf-8-sig", "utf-16", "cp1252"])
    originals = st.builds(str.encode, st.sampled_from(TEXTS[suffix]), encodings)
    read_or_refused(data.draw(mutated(originals, NOISE)), f"tasks.{suffix}")


def parquet(**options):
    more = {"when": datetime.datetime(2024, 5, 1), "price": Decimal("1.50"), "raw": b"\xff", "flag": True}
    pq.write_table(pa.Table.from_pylist([row | more for row in ROWS]), file := io.BytesIO(), **options)
    return file.getvalue()


@examples(20)  # Each starts a process.
@given(st.data())
def test_parquet(data):
    options = [
        {},
        {"compression": None, "store_schema": False},
        {"use_dictionary": False, "row_group_size": 4},
    ]
    content = bytearray(parquet(**data.draw(st.sampled_from(options))))
    rng = data.draw(st.randoms(use_true_random=True))
    for _ in range(rng.randint(1, 3)):  # In place, or the footer's offsets would refuse nearly all.
        content[rng.randrange(len(content))] = rng.choice([0, 1, 0x7F, 0xFF, rng.randrange(256)])
    read_or_refused(bytes(content), "tasks.parquet")


@examples(250)
@given(st.data())
def test_workbooks(data):
    """The damage is inside the archive, where no checksum finds it."""
    rows = [*TABLE, [1.5, datetime.date(2024, 5, 1)], [True, datetime.timedelta(hours=30)]]
    noise = st.sampled_from([each.encode() for each in XML])
    with zipfile.ZipFile(io.BytesIO(saved(rows, lambda sheet: sheet.merge_cells("B2:B3")))) as source:
        members = {name: source.read(name) for name in source.namelist()}
    name = data.draw(st.sampled_from(["xl/worksheets/sheet1.xml"] * 5 + ["xl/workbook.xml", "xl/styles.xml"]))
    members[name] = data.draw(mutated(st.just(members[name]), noise))
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for each in members.items():
            archive.writestr(*each)
    read_or_refused(file.getvalue(), "tasks.xlsx")


@pytest.mark.django_db
@examples(400)
@given(mutated(st.sampled_from(RUN_FILES), st.sampled_from(YAML)))
def test_run_files_in_the_service(text):
    try:
        read_run_file(text)
    except InvalidInput as error:
        assert all(error.problems.values())


@examples(400)
@given(text=mutated(st.sampled_from(RUN_FILES), st.sampled_from(YAML)))
def test_run_files_on_the_command_line(tmp_path, text):
    (path := tmp_path / "run.yaml").write_text(text)
    try:
        load_run_file(path)
    except CoppiceError as error:
        assert str(error)
