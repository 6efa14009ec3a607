import re
import subprocess
import sys
import time

import pytest

from benchmarks.gpu_report import ALL_SECONDS, ROOT, Part
from tests.support.families import FAMILIES


@pytest.mark.full
def test_the_report_is_written_on_a_cpu_with_tiny_shapes(tmp_path):
    command = [sys.executable, "-m", "benchmarks.gpu_report", "--tiny", "--out", tmp_path / "report.md"]
    ended = subprocess.run(
        command, cwd=ROOT, capture_output=True, text=True, timeout=ALL_SECONDS + 60, check=False
    )
    assert ended.returncode == 0, ended.stdout + ended.stderr[-2000:]
    report = (tmp_path / "report.md").read_text()
    gaps = dict(re.findall(r"^\| ([^|]+) \| (\S+e\S+) \|", report, re.M))
    assert gaps.keys() >= {family.title for family in FAMILIES.values()}
    assert re.search(r"\d+ passed", report) and re.search(r"\| [+-]\d+% \|", report)


@pytest.mark.full
@pytest.mark.parametrize(
    ("measure", "argument", "seconds", "text"),
    [(time.sleep, 600, 1, "did not finish"), (sys.exit, 3, 120, "died"), (int, "x", 120, "ValueError")],
)
def test_a_part_that_hangs_dies_or_raises_fails_alone(measure, argument, seconds, text):
    result = Part(measure, argument).result(time.monotonic() + seconds)
    assert not result.passed and text in result.text
