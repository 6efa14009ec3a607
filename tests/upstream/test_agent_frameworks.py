"""Unchanged programs on agent frameworks finish a task. The gateway is real, and the model's replies are scripted."""

from pathlib import Path

import pytest

from tests.support.scripted import TOKENIZER
from tests.upstream.agents import calling, sampled_ids, shown_before, solve, trained_ids
from tests.upstream.environments import INSTALL_SECONDS, upstream_python

pytestmark = [pytest.mark.full, pytest.mark.timeout(INSTALL_SECONDS)]

MULTIPLY = calling("multiply", a=17, b=23)
SCHEMA_SHOWN = '"properties": {"value": {'


def program(name, *requirements, **env):
    source = Path(__file__).with_name("programs") / f"on_{name.replace('-', '_')}.py"
    return {
        "command": ["python", "agent.py"],
        "files": {"agent.py": source.read_text()},
        "env": env,
        "verify": {"command": ["grep", "-x", "391", "answer.txt"]},
        "sandbox": {"python": str(upstream_python(name, *requirements))},
    }


async def test_openai_agents_with_a_tool_and_an_output_type():
    agent = program("openai-agents", "openai-agents==0.30.0", OPENAI_AGENTS_DISABLE_TRACING="1")
    turns = [MULTIPLY, '{"value": 391}']
    rollout, replies = await solve(agent, turns)
    assert replies == turns and [call.parent for call in rollout.calls] == [None, 0]
    assert SCHEMA_SHOWN in shown_before(rollout, 0) and "391" in shown_before(rollout, 1)
    assert trained_ids(rollout) == sampled_ids(turns)


async def test_langgraph_with_a_tool_loop_and_then_structured_output():
    agent = program("langgraph", "langgraph==1.3.6", "langchain-openai==1.8.11", LANGSMITH_TRACING="false")
    turns = [MULTIPLY, "It is 391.", '{"value": 391}']
    rollout, replies = await solve(agent, turns)
    assert replies == turns and [call.parent for call in rollout.calls] == [None, 0, None]
    assert "391" in shown_before(rollout, 1)
    assert [SCHEMA_SHOWN in shown_before(rollout, index) for index in range(3)] == [False, False, True]
    assert trained_ids(rollout) == sampled_ids(turns)


async def test_smolagents_whose_stop_string_cuts_off_a_made_up_observation():
    agent = program(
        "smolagents", "smolagents[openai]==1.26.0", HF_HUB_OFFLINE="1", HF_HUB_DISABLE_TELEMETRY="1"
    )
    steps = [
        "Thought: Ask.\n<code>\nx = multiply(17, 23)\nprint(x)\n</code>",
        "<code>\nfinal_answer(x)\n</code>",
    ]
    rollout, _ = await solve(agent, [f"{step}\nObservation: 999999" for step in steps])
    assert [call.parent for call in rollout.calls] == [None, 0]
    between = shown_before(rollout, 1)
    assert between.startswith("\nCalling tools:") and "391" in between and "999999" not in between
    assert trained_ids(rollout) == sorted(map(TOKENIZER.encode, steps))
