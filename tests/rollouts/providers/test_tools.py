import json
import time

import pytest

from rollouts import CoppiceError
from tests.support.scripted import TOKENIZER, play, python_reward, scripted_sampler

FUNCTIONS = '''
def add(a: int, b: int = 1) -> int:
    """Adds two numbers.

    Args:
        a: The first.
    """
    return a + b

async def echo(schema: str):
    return schema

def fail():
    raise ValueError("no luck")

def spin():
    while True: pass

def _helper(): ...
'''
COUNTER = """
class Counter:
    def __init__(self, task):
        self.total, self.saw = task["start"], sorted(task)
    def add(self, a: int):
        self.total += a
        return self.total
"""
ONE = [python_reward("def reward(): return 1")]


def call(name, **arguments):
    return f"<tool_call>{json.dumps({'name': name, 'arguments': arguments})}</tool_call>"


async def converse(replies, code=FUNCTIONS, rewards=ONE, **provider):
    return (
        await play(
            replies, size=1, rewards=rewards, provider={"kind": "tools", "code": code, **provider}, retries=0
        )
    )[0]


def results(rollout):
    return [message["content"] for message in rollout.messages if message["role"] == "tool"]


async def test_functions_are_described_and_called():
    rollout = await converse([call("add", a=2, b=3) + call("echo", schema="x"), call("add", a="7"), "done"])
    assert results(rollout) == ["5", "x", "8"]
    assert (rollout.completion, rollout.stop_reason, rollout.reward) == ("done", "stop", 1)
    assert [each.parent for each in rollout.calls] == [None, 0, 1]
    prompt = TOKENIZER.decode(rollout.calls[0].prompt_ids)
    assert '"description": "Adds two numbers."' in prompt and '"description": "The first."' in prompt
    assert "_helper" not in prompt


@pytest.mark.parametrize(
    ("reply", "told"),
    [
        (call("nope"), "no tool named 'nope'"),
        (call("_helper"), "no tool named '_helper'"),
        (call("add"), "a: Field required"),
        (call("add", a="many"), "a: Input should be a valid integer"),
        (call("add", a=1, c=2), "c: Extra inputs"),
        (call("fail"), "ValueError: no luck"),
        ('<tool_call>{"name": "add" "arguments": {}}</tool_call>', "not valid JSON"),
        ('<tool_call>{"name": "add", "arguments": {"a": 1e999}}</tool_call>', "not a finite number"),
        ('<tool_call>{"name": "add", "arguments": {"a": 1', "cut off"),
        ("<tool_call>[1]</tool_call>", "must look like"),
    ],
)
async def test_the_model_is_told_of_its_mistake_and_scored(reply, told):
    rollout = await converse([reply, "sorry"])
    assert told in results(rollout)[0]
    assert rollout.reward == 1 and rollout.calls[1].parent == 0


async def test_running_out_of_turns_is_scored():
    rollout = await converse([call("echo", schema="x" * 30)] * 2, max_turns=2, max_result_chars=10)
    assert (rollout.stop_reason, rollout.reward) == ("max_turns", 1)
    assert results(rollout)[0] == "x" * 10 + "\n[cut after 10 characters]"


async def test_a_tool_that_hangs_leaves_the_rollout_unscored():
    rollout = await converse([call("spin")], timeout=0.5)
    assert (rollout.reward, rollout.stop_reason) == (None, "error")
    assert "deadline of 0.5 s" in rollout.error and len(rollout.calls) == 1


async def test_each_rollout_has_its_own_state_and_no_hidden_column():
    rollouts = await play(
        None,
        size=3,
        sampler=scripted_sampler(lambda prompt: "done" if "tool_response" in prompt else call("add", a=5)),
        row={"start": 10, "goal": 15},
        hidden_columns=["goal"],
        provider={"kind": "tools", "code": COUNTER},
        rewards=[python_reward("def reward(rollout, goal): return rollout.state['total'] == goal")],
    )
    assert [(each.reward, each.info["state"]) for each in rollouts] == [
        (1, {"total": 15, "saw": ["start"]})
    ] * 3


async def test_blocking_tools_of_different_rollouts_overlap(tmp_path):
    barrier = f"""
import os, pathlib, time
def meet():
    folder = pathlib.Path({str(tmp_path)!r})
    (folder / str(os.getpid())).touch()
    while len(list(folder.iterdir())) < 20: time.sleep(0.02)
"""
    sampler = scripted_sampler(lambda prompt: "done" if "tool_response" in prompt else call("meet"))
    rollouts = await play(
        None, size=20, sampler=sampler, provider={"kind": "tools", "code": barrier}, rewards=ONE
    )
    assert [rollout.reward for rollout in rollouts] == [1] * 20


async def test_a_rollout_is_given_up_at_its_deadline_with_all_it_started(tmp_path):
    code = f"import os\ndef wait(): os.system('sleep 1; touch {tmp_path}/late')"
    (rollout,) = await play(
        [call("wait")], provider={"kind": "tools", "code": code}, rewards=ONE, rollout_timeout=0.4
    )
    assert (rollout.stop_reason, rollout.reward) == ("timeout", None)
    time.sleep(1)
    assert not (tmp_path / "late").exists()


async def test_a_prompt_that_fills_the_context_is_unscored():
    (rollout,) = await play(["x"], sampler=scripted_sampler(["x"], context_length=3), rewards=ONE)
    assert (rollout.stop_reason, rollout.reward) == ("context_full", None)


async def test_code_that_cannot_be_loaded_names_its_line():
    with pytest.raises(CoppiceError, match=r"(?s)tools could not be loaded.*no_such_module.*line 1"):
        await converse([], code="import no_such_module\ndef tool(): ...")


async def test_a_world_opens_the_conversation_and_its_state_arrives_whole():
    code = """
import dataclasses, enum, random, numpy
plain, fancy = random.Random(), numpy.random.default_rng()
class Mark(enum.Enum):
    X = "x"
@dataclasses.dataclass
class Move:
    mark: Mark
class Board:
    def reset(self):
        self.cells, self.drawn = {(0, 0): Move(Mark.X)}, [plain.random(), fancy.random()]
        return "The board is set."
    @property
    def taken(self): return len(self.cells)
    def put(self, mark: Mark): ...
"""
    first, second = await play(["done"] * 2, provider={"kind": "tools", "code": code}, rewards=ONE)
    assert first.messages[0]["content"] == "hello\n\nThe board is set."
    assert len({*first.info["state"].pop("drawn"), *second.info["state"]["drawn"]}) == 4
    assert first.info["state"] == {"cells": {"(0, 0)": {"mark": "x"}}, "taken": 1}
