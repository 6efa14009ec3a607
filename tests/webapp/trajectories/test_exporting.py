import csv
import io
import json
import tracemalloc

from asgiref.sync import async_to_sync

from tests.support.records import AWKWARD
from tests.webapp.trajectories.conftest import said, store
from webapp.trajectories import exporting


def stream(client, path, take, **query):
    response = client.get(f"/api/v1/{path}", query, headers={"Accept": "text/csv"})
    assert response.is_async, "Under ASGI, any other stream is read whole before it is sent."

    async def read():
        async for chunk in response:
            take(chunk)

    async_to_sync(read)()


def exported(client, run, **query):
    file = io.BytesIO()
    stream(client, f"runs/{run.pk}/rollouts/export/", file.write, **query)
    return file.getvalue().decode("utf-8-sig")


def test_jsonl_has_every_match_once_with_its_conversation(browser, hacked, played_run, monkeypatch):
    monkeypatch.setattr(exporting, "FOUND_AT_ONCE", 3)
    monkeypatch.setattr(exporting, "LOADED_AT_ONCE", 2)
    records = [json.loads(line) for line in exported(browser, hacked, text="refund").splitlines()]
    assert [each["step"] for each in records] == [1, 2, 3, 3, None, None]
    assert records[0]["messages"][-1]["content"] == "refund" and "calls" not in records[0]
    awkward = json.loads(exported(browser, played_run, calls="true").splitlines()[0])
    assert awkward["messages"][0]["content"] == AWKWARD
    assert awkward["calls"][1]["prompt_ids"] == [1, 2, 3, 4, 5]


def test_csv_keeps_formulas_inert_and_numbers_numbers(browser, bare):
    formulas = ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", "\r=1", "  =1"]
    store(bare, *(said(text, advantage=-0.5) for text in [*formulas, 'a;=1,"b"\nc']), step=1)
    text = exported(browser, bare, format="csv")
    rows = list(csv.DictReader(io.StringIO(text, newline="")))
    assert [row["completion"] for row in rows] == [*(f"'{each}" for each in formulas), 'a;=1,"b"\nc']
    assert (rows[0]["advantage"], rows[0]["prompt"]) == ("-0.5", 'Topics: "refund", pin.')
    assert exported(browser, bare, format="csv", text="absent").count("\n") == 1


def test_memory_does_not_grow_with_an_export(browser, bare, monkeypatch):
    monkeypatch.setattr(exporting, "LOADED_AT_ONCE", 5)
    store(bare, *[said("word " * 10_000)] * 150, step=1)
    sizes = []
    stream(browser, "rollouts/export/", len, text="absent")  # So that imports are not counted.
    tracemalloc.start()
    stream(browser, "rollouts/export/", lambda chunk: sizes.append(len(chunk)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert sum(sizes) > 15e6 and peak < sum(sizes) / 3
