"""Tells the formats apart. Extensions are often wrong, so they only settle what the content leaves open."""

import io
import re
from pathlib import PurePath
from typing import BinaryIO

from rollouts.errors import InvalidInput
from webapp.tables.decoding import decode
from webapp.tables.delimited import read_delimited
from webapp.tables.json_rows import read_json
from webapp.tables.table import MAX_BYTES, Table, invalid, too_many_bytes

JSON_LINES_SUFFIXES = (".jsonl", ".ndjson")
JSON_START = re.compile(r"""\s*+(\{\s*+["'}]|\[\s*+[\[\]{"])""")
JSON_LINE = re.compile(r'[\r\n]\[?\{\s*"[^"]|[\r\n]\[[\r\n]')
BINARY_HEADER = re.compile(r"[^\r\n]*?[\x00-\x08\x0e-\x1a\x1c-\x1f]")

WORKBOOK = re.compile(rb"PK\x03\x04.{26}(\[Content_Types\]|_rels/|docProps/|xl/)", re.DOTALL)
OTHER_FORMATS = {
    rb"\xd0\xcf\x11\xe0": "an old Excel workbook (.xls), or one with a password. Save it as a plain .xlsx",
    rb"PK\x03\x04.*opendocument\.spreadsheet": "an OpenDocument spreadsheet. Save it as .xlsx or CSV",
    rb"PK\x03\x04|7z\xbc\xaf|Rar!\x1a|.{257}ustar[\0 ]": "an archive. Unpack it and upload the table in it",
    rb"\x1f\x8b|BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd": "compressed. Unpack it and upload the result",
    rb"ARROW1|\xff\xff\xff\xff": "in Arrow format. Save it as Parquet",
    rb"SQLite format 3\0": "an SQLite database. Export the table as CSV",
    rb"%PDF-|\{\\rtf": "a document. Upload CSV, TSV, JSONL, JSON, Parquet or Excel",
    rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype|html|\?xml|table)": "HTML or XML. Export the table as CSV",
    rb"version \S+git-lfs": "a Git LFS pointer. Run `git lfs pull` to get the data itself",
}


def read_table(file: BinaryIO, filename: str, sheet: str = "") -> Table:
    """Read CSV, TSV, JSONL, JSON, Parquet or Excel. Raises `InvalidInput`, or `TooLarge` past a limit."""
    content = _read_bytes(file)
    if WORKBOOK.match(content):
        from webapp.tables.workbook import read_workbook  # openpyxl is slow to import.

        table = read_workbook(content, sheet)
    elif sheet:
        raise InvalidInput({"sheet": "only an Excel workbook (.xlsx) has sheets. Leave this blank"})
    # The file's first record follows the marker, and never starts with a letter as a header would.
    elif re.match(rb"PAR1[\x00-\x08\x0e-\x1f]", content) or content[:4] == content[-4:] == b"PAR1":
        from webapp.tables.parquet_process import read_parquet_apart

        table = read_parquet_apart(content)
    else:
        _refuse_other_formats(content[:4096])
        text = decode(content)
        del content  # Or the file would be held three times.
        text = _undo_converted_line_ends(text)
        table = _read_text(text, PurePath(filename).suffix.lower())
    if not table.rows or not table.columns:
        raise invalid("the file has no rows of data")
    return table


def _read_bytes(file: BinaryIO) -> bytes:
    if file.seekable():
        start = file.tell()
        file.seek(0, 2)
        if file.tell() - start > MAX_BYTES:
            raise too_many_bytes()
        file.seek(start)
    content = io.BytesIO()
    while chunk := file.read(2**22):
        content.write(chunk)
        if content.tell() > MAX_BYTES:
            raise too_many_bytes()
    return content.getvalue()


def _refuse_other_formats(start: bytes) -> None:
    for signature, description in OTHER_FORMATS.items():
        if re.match(signature, start, re.DOTALL):
            raise invalid(f"the file is {description}")


def _undo_converted_line_ends(text: str) -> str:
    """An editor that saves CRLF or CR also changes the breaks inside cells. Mixed ends are left alone."""
    if "\n" not in text:
        return text.replace("\r", "\n")
    if text.count("\r\n") == text.count("\n") == text.count("\r"):
        return text.replace("\r\n", "\n")
    return text


def _read_text(text: str, suffix: str) -> Table:
    if re.fullmatch(r'[\s,;|"]*+', text):
        raise invalid("the file is empty")
    if text.startswith("```"):
        raise invalid("line 1: the data is wrapped in a Markdown code block. Remove the ``` lines around it")
    if BINARY_HEADER.match(text) and not JSON_START.match(text):
        raise invalid("the file is binary, not text. Upload CSV, TSV, JSONL, JSON, Parquet or Excel")
    named_json = suffix in (".json", *JSON_LINES_SUFFIXES)
    # JSON below a stray first line must fail as JSON, and not pass as a column of text.
    has_json_line = suffix not in (".csv", ".tsv") and JSON_LINE.search(text, 0, 1000)
    if not (JSON_START.match(text) or has_json_line or (named_json and re.match(r"\s*+[\[{]", text))):
        table = read_delimited(text, suffix)
        if len(table.columns) > 1 or not named_json:
            return table
    return read_json(text, named_lines=suffix in JSON_LINES_SUFFIXES)
