"""Against a stand-in for the package. tests/upstream has the real one."""

import json

import pytest

from rollouts import CoppiceError
from rollouts.collection.mixture import Source, open_mixture
from rollouts.environment import EnvironmentSpec
from rollouts.providers import reasoning_gym
from rollouts.schema import parse
from tests.support.scripted import play

PACKAGE = """
import sys, types, importlib.metadata

class Sums:
    def __init__(self, name, seed, size):
        self.seed, self.size = seed, size
    def __getitem__(self, index):
        return {"question": f"{self.seed} + {index} + {self.size}", "answer": self.seed + index + self.size}
    def score_answer(self, answer, entry):
        return answer == str(entry["answer"])

stand_in = types.SimpleNamespace(create_dataset=Sums, DATASETS=["sums"])
sys.modules["reasoning_gym"] = sys.modules["reasoning_gym.factory"] = stand_in
importlib.metadata.version = lambda _: "0"
"""
PROVIDER = {"kind": "reasoning_gym", "generator": "sums", "size": 30, "held_out_size": 3, "seed": 1}


@pytest.fixture(autouse=True)
def _stand_in(monkeypatch):
    real = reasoning_gym.Program
    monkeypatch.setenv("COPPICE_ALLOW_UNSANDBOXED", "1")
    monkeypatch.setattr(
        reasoning_gym, "Program", lambda label, host, code, *rest: real(label, host, PACKAGE + code, *rest)
    )


async def ignore(notice):
    pass


def opened(**spec):
    return open_mixture([Source("gym", parse(EnvironmentSpec, {"provider": PROVIDER, **spec}))], ignore)


async def test_stored_tasks_are_played_by_a_provider_that_did_not_generate_them():
    async with opened() as mixture:
        (member,) = mixture.members
    for row in json.loads(json.dumps([member.tasks.rows[25], member.held_out.rows[2]])):
        rollouts = await play([row["answer"], "no"], row=row, provider=PROVIDER, prompt=None)
        assert {each.completion: each.reward for each in rollouts} == {row["answer"]: 1, "no": 0}


@pytest.mark.parametrize("row", [{"question": "1 + 1"}, {"question": "1 + 1", "seed": 7}, {"seed": [7]}])
async def test_a_task_from_elsewhere_is_refused(row):
    with pytest.raises(ExceptionGroup) as raised:
        await play(["2"], row=row, provider=PROVIDER, prompt=None)
    assert raised.group_contains(CoppiceError, match="only the tasks that it generates")
