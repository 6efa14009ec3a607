import csv
import datetime
import gzip
import io
import json
import random
import zipfile
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollouts.errors import InvalidInput, TooLarge
from rollouts.prompts.templates import offered_tools
from webapp.tables import MAX_BYTES, MAX_ROWS, parquet, read_table

ROWS = [
    {"Text": "Hello, café", "label": "007"},
    {"Text": 'She said "no";\nMüller’s €5 | gone', "label": ""},
    {"Text": " padded ", "label": "1.50"},
]
seeded = settings(derandomize=True, max_examples=100, deadline=None, database=None)


def read(content, filename="tasks.csv"):
    return read_table(io.BytesIO(content.encode() if isinstance(content, str) else content), filename)


def refusal(content, filename="tasks.csv", error=InvalidInput):
    with pytest.raises(InvalidInput) as caught:
        read(content, filename)
    assert type(caught.value) is error
    return caught.value.problems["file"]


def as_csv(rows=ROWS, **options):
    text = io.StringIO()
    writer = csv.writer(text, **{"lineterminator": "\n", **options})
    writer.writerows([list(rows[0]), *(row.values() for row in rows)])
    return text.getvalue()


def as_lines(rows=ROWS):
    return "".join(json.dumps(row) + "\n" for row in rows)


def as_parquet(table, **options):
    file = io.BytesIO()
    pq.write_table(table, file, **options)
    return file.getvalue()


def as_zip(member):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr(member, "x")
    return file.getvalue()


SAVED_FORMS = {
    "csv": as_csv(),
    "tabs": as_csv(delimiter="\t"),
    "semicolons": as_csv(delimiter=";"),
    "pipes": as_csv(delimiter="|"),
    "all quoted": as_csv(delimiter=";", quoting=csv.QUOTE_ALL),
    "excel hint": "sep=^\n" + as_csv(delimiter="^"),
    "crlf between rows": as_csv(lineterminator="\r\n"),
    "crlf everywhere": as_csv().replace("\n", "\r\n"),
    "cr": as_csv().replace("\n", "\r"),
    "blank rows": "\n" + as_csv(lineterminator="\n\n,\n  \n"),
    "empty columns": as_csv(lineterminator=",,\n"),
    "spaces in header": as_csv().replace("Text,label", " Text , label\xa0"),
    "title": "Support tickets 2024\n" + as_csv(),
    "padded title": "Tickets,\n,\n" + as_csv(),
    "title with a comma": "Exported May 1, 2024\n\n" + as_csv(),
    "labelled notes": "Source:,desk\nYear:,2024\n\n" + as_csv(),
    "comments": "# exported, today\n# by hand\n" + as_csv(),
    "jsonl": as_lines(),
    "jsonl with gaps": as_lines().replace("}\n", "}\r\n\r\n\ufeff"),
    "json": json.dumps(ROWS, indent=2, ensure_ascii=False),
    "wrapped json": json.dumps({"version": 1, "tags": ["a"], "data": ROWS}, indent=2),
    "parquet": as_parquet(pa.Table.from_pylist(ROWS), row_group_size=2),
    **{name: as_csv().encode(name) for name in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252")},
    "utf-16 jsonl": as_lines().encode("utf-16-le"),
}


@pytest.mark.parametrize("form", SAVED_FORMS)
def test_every_saved_form_gives_the_same_rows_under_any_name(form):
    for filename in ("a.csv", "A.TSV", "a.json", "a.jsonl", "a.parquet", "a"):
        table = read(SAVED_FORMS[form], filename)
        assert (table.columns, table.rows) == (["Text", "label"], ROWS), filename


@pytest.mark.parametrize(
    ("content", "cells"),
    [
        ("prompt\nHello, world\nBye, now\n", ["Hello, world", "Bye, now"]),
        ("prompt\n\nHello, world\nBye, now\n", ["Hello, world", "Bye, now"]),
        ('prompt\n"a,\nb"\nx; y | z\n1,000 or 2,000\n', ["a,\nb", "x; y | z", "1,000 or 2,000"]),
        ("prompt\ncat,dog\nred,blue\n", ["cat,dog", "red,blue"]),
        ("prompt\n1,000\n2,500\n", ["1,000", "2,500"]),
        ("prompt,,\nhi there,,\nbye,,\n", ["hi there", "bye"]),
        ('Weekly report\n""\nprompt\nSay hi, twice\n', ["Say hi, twice"]),
        ("# Source: desk\nprompt\nSay hi\n", ["Say hi"]),
    ],
)
def test_a_single_column_keeps_its_punctuation(content, cells):
    assert read(content).rows == [{"prompt": cell} for cell in cells]


@pytest.mark.parametrize(
    ("content", "rows"),
    [
        (",text\n0,a\n1,b\n", [{"column_1": "0", "text": "a"}, {"column_1": "1", "text": "b"}]),
        ('a, b\n1, "x, y"\n', [{"a": "1", "b": "x, y"}]),
        ('a\tb\n"Hi" she said\t1\n"open\t2\n', [{"a": '"Hi" she said', "b": "1"}, {"a": '"open', "b": "2"}]),
        ("tags,n\na|b|c|d,1\ne|f|g|h,2\n", [{"tags": "a|b|c|d", "n": "1"}, {"tags": "e|f|g|h", "n": "2"}]),
        ("a,b\nx,1\ny,2\nsum,7\n", [{"a": "x", "b": "1"}, {"a": "y", "b": "2"}, {"a": "sum", "b": "7"}]),
        ("a;b\n1,5;2,5\n", [{"a": "1,5", "b": "2,5"}]),
        ("# of turns,b\n1,x\n", [{"# of turns": "1", "b": "x"}]),
        ("a,b\n1,2,\n3,4,\n", [{"a": "1", "b": "2"}, {"a": "3", "b": "4"}]),
        ("a,b\nx\0y,\u2028\f.\n", [{"a": "x\0y", "b": "\u2028\f."}]),
        (f"a,b\n{'x' * 300_000},1\n", [{"a": "x" * 300_000, "b": "1"}]),
    ],
    ids=lambda value: None if isinstance(value, bytes) else repr(value)[:30],
)
def test_awkward_delimited_files(content, rows):
    assert read(content).rows == rows


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('a,b\n"1\n1",2\n3\n', "line 4: the header has 2 columns, but this row has 1, so 'b' is missing"),
        ("sep=,\na,b\n1,2\n3,4,5\n", "line 4: the header has 2 columns, but this row has 3"),
        ("a,b\n1,2\nHello, world,\n", "line 3"),
        ("a,b\n1,2,3\n4,5,6\n", "line 2"),
        ('a,b\n1,2\n"3,4\n5,6\n', "line 3: a cell that starts with a quote is never closed"),
        ('"a,b\n1,2\n', "line 1: a cell that starts with a quote"),
        ("a,b, a\n1,2,3\n", "line 1: two columns are named 'a'"),
        ("a,b\n1,2\na,b\n3,4\n", "line 3: the header appears again"),
        ("words\ncat,dog\nred,blue\n", "line 1: 'words' could be a title or the header"),
        ("text,\nhi,a\nbye,b\n", "line 1: 'text' could be a title or the header"),
        ("Weekly report\n\nsentence\nSay hi\n", "line 1: 'Weekly report' could be a title"),
        ("In,,Out\na,b,c\n1,2,3\n4,5,6\n", "Keep one header row"),
        ("```csv\na\nb\n```\n", "Markdown"),
        ("", "empty"),
        ("\ufeff \r\n", "empty"),
        ("a,b\n", "no rows"),
        (",,\n,,\n", "empty"),
        ("| a | b |\n|---|---|\n| 1 | 2 |\n", "Markdown"),
        ("Report for May\n\na,b\n1,2\n3\n4\n", "line 5"),
        ("user prompt text\nSay a,b\nSay c,d\n", "could be a title"),
        ("a,b\ncafé,1\n".encode() + b"caf\xe9,2\n", "line 3: this is not valid UTF-8"),
        ("a,b\n1,2\n".encode("utf-16")[:-1], "cut short"),
        ("a,b\nПривет мир,1\n".encode("cp1251"), "in an encoding other than"),
        ("a,b\nこんにちは,1\n".encode("shift_jis"), "Save the file as UTF-8"),
        ("a,b\n你好世界,1\n".encode("gbk"), "Save the file as UTF-8"),
        ("a,b\n“Hi” – it’s fine…,1\n".encode("mac_roman"), "Save the file as UTF-8"),
        (as_zip("[Content_Types].xml"), "not a workbook"),
        ("a,b\n,(kg)\nx,1\n", "line 2: this looks like a row of units"),
        ('a,b\nx,"1,000"\ny,2\nTotal,1002\n', "line 4: this is a row of totals"),
        (b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1", "Excel workbook"),
        (as_zip("tasks.csv"), "archive"),
        (gzip.compress(b"a,b\n1,2\n"), "compressed"),
        (b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR", "binary"),
        (random.Random(0).randbytes(5000), "binary"),
        ("<!DOCTYPE html>\n<p>Sign in</p>", "HTML"),
        (SAVED_FORMS["parquet"][:-20], "damaged or cut short"),
        ('{"a": 1}\n\n{"a": 2\n{"a": 3}\n', "line 3: this is not valid JSON"),
        ('{"a": 1}\n[1]\n', "line 2: a row must be an object"),
        ('[\n{"a": 1},\n"b"\n]', "line 3: a row must be an object"),
        ('[{"a": 1}', "ends before its list does"),
        ('[{"a": 1}]\n[{"a": 2}]', "line 2: more follows the list"),
        ("{'a': 1}\n{'a': 2}\n", "line 1: this is not valid JSON"),
        ('{"a": 1, "a": 2}\n', "line 1: an object has the key 'a' twice"),
        ('{"a": ' + "9" * 5000 + "}", "too many digits"),
        ('{"train": [{"a": 1}], "test": [{"a": 2}]}', "several lists ('train', 'test')"),
        ('{"data": [{"a": 1}, 2]}', "item 2 of 'data'"),
        ('{"a": {"0": "x"}, "b": {"0": "y"}}', "orient='records'"),
        ("[]", "no rows"),
    ],
    ids=lambda value: None if isinstance(value, bytes) else ascii(value)[:30],
)
def test_refusals_name_the_cause(content, expected):
    assert expected in refusal(content)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32-be"])
@given(text=st.text(st.characters(categories=["L", "N", "S"]), min_size=1, max_size=12))
def test_unicode_is_never_taken_for_another_encoding(encoding, text):
    assert read(f"a,b\n1,{text}\n".encode(encoding)).rows == [{"a": "1", "b": text}]


def test_text_in_a_json_file_is_not_taken_for_a_column():
    assert "line 1: this is not valid JSON" in refusal("hello\nworld\n", "a.jsonl")
    assert "line 1: this is not valid JSON" in refusal('My tasks\n{"a": 1, "b": 2}\n{"a": 3, "b": 4}\n', "a")


def test_json_rows_load_as_written():
    table = read(
        '{"z": null, "a": {"y": 1, "b": [NaN, -Infinity, 1e999]}}\n'
        '{"new": 12345678901234567890123, "z": "\\u0000\\ud800\u2028"}\n',
        "a.jsonl",
    )
    assert table.columns == ["z", "a", "new"]
    assert json.dumps(table.rows) == json.dumps(
        [
            {"z": None, "a": {"y": 1, "b": [None, None, None]}},
            {"new": 12345678901234567890123, "z": "\0\ud800\u2028"},
        ]
    )


def test_a_lone_row_is_not_taken_for_a_wrapper():
    chat = {"messages": [{"role": "user", "content": "Hi"}]}
    cases = {"prompt": "Add", "cases": [{"in": 1}]}
    assert read(json.dumps(chat), "a.json").rows == [chat]
    assert read(json.dumps(cases), "a.jsonl").rows == [cases]


def test_parquet_values_become_json():
    nanoseconds = pa.timestamp("ns", "UTC")
    columns = {
        "day": [datetime.date(2024, 2, 29)],
        "moments": pa.array([[{"at": 1_000_001_001}]], pa.list_(pa.struct([("at", nanoseconds)]))),
        "wait": pa.array([1_500_000_001], pa.duration("ns")),
        "price": [Decimal("12345678901234567.10")],
        "scores": [[float("nan"), 0.5]],
        "text": ["é".encode()],
        "blob": [b"\xff"],
        "counts": pa.array([[(1, "a")]], pa.map_(pa.int8(), pa.string())),
        "kind": pa.array(["x"]).dictionary_encode(),
        "nothing": [None],
    }
    assert read(as_parquet(pa.table(columns))).rows == [
        {
            "day": "2024-02-29",
            "moments": [{"at": "1970-01-01T00:00:01.000001+00:00"}],
            "wait": 1.5,
            "price": "12345678901234567.10",
            "scores": [None, 0.5],
            "text": "é",
            "blob": "data:application/octet-stream;base64,/w==",
            "counts": {"1": "a"},
            "kind": "x",
            "nothing": None,
        }
    ]


def test_parquet_refusals_name_the_column():
    assert "two columns are named 'a'" in refusal(as_parquet(pa.table([[1], [2]], names=["a", "a"])))
    assert "column 'day'" in refusal(as_parquet(pa.table({"day": pa.array([2**30], pa.date32())})))


def test_an_oversized_file_is_refused_unread(tmp_path):
    with (tmp_path / "big.csv").open("w+b") as file:
        file.truncate(MAX_BYTES + 1)
        with pytest.raises(TooLarge, match="256 MiB"):
            read_table(file, "big.csv")


@pytest.mark.parametrize("nested", [False, True])
def test_parquet_that_unpacks_past_the_limit_is_refused(nested):
    column = pa.DictionaryArray.from_arrays([0] * 100_000, ["x" * 100_000])
    if nested:
        column = pa.ListArray.from_arrays([0, len(column)], column)
    content = as_parquet(pa.table({"text": column}), store_schema=False)
    assert len(content) < 100_000
    assert "once unpacked" in refusal(content, error=TooLarge)


def test_parquet_whose_values_share_prefixes_is_measured_in_full(monkeypatch):
    monkeypatch.setattr(parquet, "MAX_BYTES", 100_000)
    table = pa.table({"text": ["x" * 1000] * 200})
    content = as_parquet(table, use_dictionary=False, column_encoding="DELTA_BYTE_ARRAY")
    with pytest.raises(TooLarge, match="once unpacked"):
        parquet.read_parquet(content)


def test_parquet_whose_footer_understates_its_size_is_refused(monkeypatch):
    monkeypatch.setattr(parquet, "MAX_BYTES", 100_000)
    content = as_parquet(pa.table({"text": ["x" * 1000] * 200}), use_dictionary=False, compression="zstd")
    size = pq.ParquetFile(io.BytesIO(content)).metadata.row_group(0).column(0).total_uncompressed_size
    as_written = bytes([2 * size & 127 | 128, 2 * size >> 7 & 127 | 128, 2 * size >> 14])
    understated = content.replace(as_written, b"\x80\x80\x01")
    assert understated != content
    with pytest.raises(TooLarge, match="once unpacked"):
        parquet.read_parquet(understated)


def test_parquet_that_aborts_its_reader_is_refused():
    content = as_parquet(pa.table({"text": ["a", "b"]}), store_schema=False)
    as_boolean = content.replace(b"\x15\x0c%\x02\x18\x04text", b"\x15\x00%\x02\x18\x04text")
    assert "the Parquet file is damaged" in refusal(as_boolean)


def test_a_small_file_cannot_stand_for_gigabytes_of_names():
    name, count = "n" * 100_000, 20_000
    for content in (f"{name}\n" + "1\n" * count, as_parquet(pa.table({name: [1] * count}))):
        assert "1,000,000,000 characters" in refusal(content, error=TooLarge)


def test_one_endless_json_row_is_refused_unread(monkeypatch):
    monkeypatch.setattr("webapp.tables.table.MAX_VALUES", 1000)
    assert "1,000 values" in refusal(json.dumps([{"a": [[]] * 1001}]), error=TooLarge)


def test_the_row_limit_holds_in_every_format(monkeypatch):
    assert "1,000,000 rows" in refusal(as_parquet(pa.table({"a": pa.nulls(MAX_ROWS + 1)})), error=TooLarge)
    monkeypatch.setattr("webapp.tables.table.MAX_ROWS", len(ROWS))
    for write in (as_csv, as_lines, json.dumps, lambda rows: json.dumps({"data": rows})):
        assert read(write(ROWS)).rows == ROWS
        assert "rows" in refusal(write([*ROWS, ROWS[0]]), error=TooLarge)


def test_the_column_limit():
    rows = [{f"c{number}": "1" for number in range(2001)}]
    for content in (as_csv(rows), as_lines(rows)):
        assert "2,000 columns" in refusal(content, error=TooLarge)


def test_the_depth_limit():
    def nested(levels):
        return '{"a": 1}\n{"deep": ' + "[" * (levels - 1) + "]" * (levels - 1) + "}\n"

    assert len(read(nested(64)).rows) == 2
    assert "line 2, field 'deep'" in refusal(nested(65), error=TooLarge)
    assert "line 2" in refusal(nested(100_000), error=TooLarge)


names = st.lists(st.from_regex(r"[A-Za-z][a-z_]{0,8}", fullmatch=True), min_size=1, max_size=4, unique=True)
cells = st.text(st.sampled_from(',;|\t"\n #ab1é€'), max_size=8)
values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=3),
    max_leaves=5,
)


@seeded
@given(st.data(), names, st.sampled_from(",;|\t"), st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]))
def test_what_the_csv_module_writes_comes_back(data, columns, delimiter, encoding):
    row = st.tuples(*[cells] * len(columns)).filter(lambda row: "".join(row).strip() and [*row] != columns)
    rows = [dict(zip(columns, row, strict=True)) for row in data.draw(st.lists(row, min_size=1, max_size=5))]
    quoting = (
        csv.QUOTE_ALL if len(columns) == 1 else data.draw(st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
    )
    assert read(as_csv(rows, delimiter=delimiter, quoting=quoting).encode(encoding)).rows == rows


@seeded
@given(st.lists(st.dictionaries(st.text(max_size=5), values, min_size=1, max_size=3), min_size=1, max_size=4))
def test_what_the_json_module_writes_comes_back(rows):
    assert json.dumps(read(as_lines(rows), "a.jsonl").rows) == json.dumps(rows)
    assert json.dumps(read(json.dumps(rows, ensure_ascii=False), "a.json").rows) == json.dumps(rows)


@seeded
@given(
    st.sampled_from([form for name, form in SAVED_FORMS.items() if name != "parquet"]),
    st.integers(0, 2000),
    st.binary(max_size=3),
    st.booleans(),
)
def test_a_damaged_file_is_read_or_refused_but_never_crashes(content, position, noise, cut):
    content = content.encode() if isinstance(content, str) else content
    position %= len(content)
    try:
        table = read(content[:position] + noise + (b"" if cut else content[position + len(noise) :]))
    except InvalidInput as error:
        assert error.problems["file"]
    else:
        assert json.dumps(table.rows, allow_nan=False) != "[]"


@pytest.mark.parametrize("is_list", [True, False])
def test_tools_of_arrows_json_type_are_offered_as_they_were_written(is_list):
    tools = [{"type": "function", "function": {"name": "f", "parameters": {"default": None}}}]
    texts = pa.array([json.dumps(tools[0] if is_list else tools)], pa.json_())
    column = pa.ListArray.from_arrays([0, 1], texts) if is_list else texts
    [row] = read_table(io.BytesIO(as_parquet(pa.table({"tools": column}))), "rows.parquet").rows
    assert (
        row["tools"]
        == offered_tools(row)
        == offered_tools({"tools": texts.to_pylist() if is_list else tools})
        == tools
    )
