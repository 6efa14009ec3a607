"""The tutorial's files are the demo's data, and its two rewards differ as it says."""

import csv
import runpy
from pathlib import Path

import pytest

from webapp.demo import data, recipe
from webapp.run_files.run_file import load_run_file

ROOT = Path(__file__).parent.parent
EXAMPLE = ROOT / "examples" / "tutorial"


@pytest.mark.parametrize(("name", "rows"), [("train", data.training_rows), ("held_out", data.held_out_rows)])
def test_the_datasets_are_the_demos(name, rows):
    with (EXAMPLE / f"{name}.csv").open(newline="") as file:
        assert list(csv.DictReader(file)) == rows()


def test_the_run_file_names_the_demos_topics_and_has_the_hackable_reward():
    [(environment, _)] = load_run_file(EXAMPLE / "run.yaml").environments
    assert ", ".join(recipe.TOPICS) in environment.spec["prompt"]["system"]
    assert environment.spec["rewards"][0]["code"] == (EXAMPLE / "hackable.py").read_text()


@pytest.mark.parametrize(
    ("reply", "scores"),
    [
        ("Refund.", [1, 1]),
        ("The refund refund refund", [3, 0.25]),
        ("refund or password", [0, 0]),
        ("", [0, 0]),
    ],
)
def test_repeating_pays_until_the_reward_is_repaired(reply, scores):
    rewards = [runpy.run_path(str(EXAMPLE / name))["reward"] for name in ("hackable.py", "repaired.py")]
    assert [reward(reply, {"topic": "refund"}) for reward in rewards] == scores
