import csv
import gzip
import json
import sqlite3

import openpyxl
import pyarrow
import pytest
from pyarrow import parquet

from rollouts.collection.leaks import leak_warnings
from rollouts.environment import EnvironmentSpec
from rollouts.environment_files import with_files
from rollouts.prompts.tasks import Tasks
from rollouts.sandbox.archives import read_archive
from tests.support.agents import agent
from tests.support.archives import zipped
from tests.support.scripted import play

ROWS = [
    {"question": f'Combien coûte "le café" numéro {number}?', "answer": number % 7} for number in range(60)
]


def save(path, rows):
    table = [list(rows[0]), *(list(row.values()) for row in rows)]
    if path.suffix in (".csv", ".tsv"):
        with path.open("w", encoding=path.stem, newline="") as file:
            csv.writer(file, delimiter=";" if path.suffix == ".csv" else "\t").writerows(table)
    elif path.suffix == ".parquet":
        parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    elif path.suffix == ".xlsx":
        book = openpyxl.Workbook()
        for line in table:
            book.active.append(line)
        book.save(path)
    elif path.suffix == ".db":
        with sqlite3.connect(path) as database:
            database.execute(f"CREATE TABLE t ({', '.join(f'{name} TEXT' for name in table[0])})")
            database.executemany(f"INSERT INTO t VALUES ({', '.join('?' * len(table[0]))})", table[1:])
    else:
        content = "\n".join(map(json.dumps, rows)).encode()
        path.write_bytes(gzip.compress(content) if path.suffix == ".gz" else content)


def warnings_of(files=None, **settings):
    spec = EnvironmentSpec.model_validate({"hidden_columns": ["answer"], **settings})
    spec = with_files(spec, lambda _: read_archive(zipped(files)), pytest.fail)
    return leak_warnings(spec, [Tasks("tasks", ROWS, spec)])


@pytest.mark.parametrize(
    "name", ["a.jsonl", "a.jsonl.gz", "utf-8.csv", "cp1252.csv", "utf-16.tsv", "a.parquet", "a.xlsx", "a.db"]
)
def test_the_dataset_is_found_in_any_format_but_not_without_its_hidden_column(tmp_path, name):
    path = tmp_path / "deep" / name
    path.parent.mkdir()
    save(path, ROWS[::-1])
    mounted = agent("", sandbox={"mounts": [str(tmp_path)]})
    (warning,) = warnings_of(provider=mounted)
    assert f"(answer) of the dataset in {path}." in warning
    (warning,) = warnings_of({name: path.read_bytes()}, provider=agent(""), files_archive="0" * 64)
    assert f"in {name}." in warning

    verify = {"command": ["true"], "files_archive": "0" * 64}
    assert not warnings_of({name: path.read_bytes()}, provider=agent("", verify=verify))
    assert not warnings_of({name: path.read_bytes()}, files_archive="0" * 64)  # Only rewards see it.
    path.unlink()
    save(path, [{"question": f"{row['question']} Give the answer in digits."} for row in ROWS])
    assert not warnings_of(provider=mounted)


def test_a_verifier_that_is_among_the_agents_files_is_named():
    provider = agent("", verify={"command": ["python", "./check.py"]}, files_archive="0" * 64)
    (warning,) = warnings_of({"check.py": ""}, provider=provider)
    assert "The verifier runs check.py, which the agent can read and change" in warning


async def test_the_warning_is_a_notice_of_the_run(tmp_path):
    save(tmp_path / "rows.jsonl", ROWS)
    provider = {"kind": "tools", "code": "def f(): pass", "isolation": {"mounts": [str(tmp_path)]}}
    await play(["a"], row=ROWS[0], notices=(notices := []), provider=provider, hidden_columns=["answer"])
    assert any("rows.jsonl" in each for each in notices)
