"""Whatever users' code does, no rollout gets another's score or tool result."""

import asyncio

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.scripted import play, python_reward

MISCHIEF = """
import os, signal, time

def _answer(text):
    act, number = text.split()
    if act.startswith("fork"):
        if not (child := os.fork()):
            if act == "fork_raise":
                raise ValueError("in the child")
            if act == "fork_exit":
                raise SystemExit
            return -1
        os.waitpid(child, 0)
    elif act == "exit":
        os._exit(0)
    elif act == "hang":
        time.sleep(60)
    elif act == "print":
        print('[1, {"value": -1}]')
    elif act == "scribble":
        for descriptor in range(3, 20):
            try:
                os.write(descriptor, b'[999, {"value": -1}]\\n')
            except OSError:
                pass
    elif act == "kill_server":
        os.kill(os.getppid(), signal.SIGKILL)
        time.sleep(60)
    return int(number)
"""
HARMLESS = ["plain", "print", "fork_return", "fork_raise", "fork_exit"]
acts = st.lists(
    st.sampled_from([*HARMLESS, "exit", "hang", "scribble", "kill_server"]), min_size=3, max_size=7
)


def assert_own(acts, rewards):
    assert rewards == [number if act in HARMLESS else None for number, act in enumerate(acts)]


@settings(max_examples=8)
@given(acts)
def test_a_score_belongs_to_its_rollout(acts):
    reward = python_reward(
        f"{MISCHIEF}def reward(completion): return _answer(completion)", timeout=1, concurrency=1
    )
    rollouts = asyncio.run(play([f"{act} {number}" for number, act in enumerate(acts)], rewards=[reward]))
    assert_own(acts, [each.reward for each in rollouts])


@pytest.mark.parametrize("act", [*HARMLESS[1:], "exit", "hang", "scribble"])
async def test_a_tools_result_belongs_to_its_call(act):
    calls = [
        f'<tool_call>{{"name": "do", "arguments": {{"text": "{each}"}}}}</tool_call>'
        for each in (f"{act} 1", "plain 2")
    ]
    provider = {"kind": "tools", "code": f"{MISCHIEF}def do(text: str): return _answer(text)", "timeout": 1}
    [rollout] = await play(
        [*calls, "done"],
        size=1,
        provider=provider,
        retries=0,
        rewards=[python_reward("def reward(): return 1")],
    )
    results = [each["content"] for each in rollout.messages if each["role"] == "tool"]
    assert (results, rollout.reward) == ((["1", "2"], 1) if act in HARMLESS else ([], None))
