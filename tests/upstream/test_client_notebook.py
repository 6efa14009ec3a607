"""The client in a real IPython, with real pandas, polars and datasets."""

import json
import subprocess
from pathlib import Path

import pytest

import coppice
from tests.upstream.environments import upstream_python

pytestmark = [pytest.mark.full, pytest.mark.timeout(900)]

PACKAGES = ["datasets==5.2.0", "ipython==9.19.1", "pandas==3.1.2", "pillow==13.0.0", "polars==2.2.0"]
CELLS = [
    "import enum, math\nSCALE = 2\nclass Size(enum.Enum):\n    BIG = 1",
    "class Shop:\n    def price(self, size: Size):\n        return 0",
    "import asyncio\nawait asyncio.sleep(0)\n%time x = 1\ndef helper(n):\n    return math.floor(n) * SCALE",
    "class Shop:\n    def price(self, size: Size):\n        return helper(size.value + 0.5)",
    "from coppice.source import source_of\nresults = {'code': source_of([Shop], 'tools')}",
    """
import datasets, json, pandas, pathlib, PIL.Image, polars
from coppice.tables import as_file
frame = pandas.DataFrame({"n": pandas.array([1, None]), "day": pandas.to_datetime(["2024-02-29", None])})
tables = {
    "pandas": frame,
    "indexed": pandas.DataFrame({"k": ["a"], "v": [[1]]}).set_index("k"),
    "polars": polars.DataFrame({"n": [1, None], "inner": [{"a": 1}, {"a": 2}]}),
    "datasets": datasets.Dataset.from_dict({"n": [1], "picture": [PIL.Image.new("RGB", (2, 2))]}).with_format("pandas"),
}
for name, table in tables.items():
    results[name] = list(map(json.loads, as_file(table, name, pathlib.Path()).read_text().splitlines()))
pathlib.Path("results.json").write_text(json.dumps(results))
""",
]
NOTEBOOK = f"""
from IPython import InteractiveShell
for cell in {CELLS!r}:
    InteractiveShell.instance().run_cell(cell, store_history=True).raise_error()
"""


def test_a_notebooks_classes_and_tables_travel(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    monkeypatch.setenv("PYTHONPATH", str(Path(coppice.__file__).parents[1]))
    command = [upstream_python("notebook", "httpx<1", *PACKAGES), "-c", NOTEBOOK]
    subprocess.run(command, cwd=tmp_path, check=True, timeout=800)

    results = json.loads((tmp_path / "results.json").read_text())
    exec(results["code"], sent := {})
    assert sent["Shop"]().price(sent["Size"].BIG) == 2
    assert results["pandas"] == [{"n": 1, "day": "2024-02-29T00:00:00"}, {"n": None, "day": None}]
    assert results["indexed"] == [{"k": "a", "v": [1]}]
    assert results["polars"] == [{"n": 1, "inner": {"a": 1}}, {"n": None, "inner": {"a": 2}}]
    assert results["datasets"][0]["picture"].startswith("data:image/png;base64,iVBOR")
