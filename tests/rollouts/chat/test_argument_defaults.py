import json

import pytest

from rollouts import Outcome, Policy
from rollouts.policy import recorded_rollout
from tests.rollouts.chat.test_templates import HELLO, RESULT
from tests.support.scripted import scripted_sampler

FLAG = {"type": "boolean", "default": False}
SCHEMA = {
    "properties": {
        "path": {"type": "string"},
        "note": {"type": "string"},
        "all": FLAG,
        "edits": {"anyOf": [{"type": "array", "items": {"$ref": "#/$defs/Edit"}}, {"type": "null"}]},
    },
    "required": ["path"],
    "$defs": {"Edit": {"properties": {"all": FLAG}}},
}


@pytest.mark.parametrize(
    ("sampled", "repeated", "continues"),
    [
        ({"path": "a"}, {"all": False, "path": "a"}, True),
        ({"path": "a", "all": False}, {"path": "a"}, True),
        ({"path": "a"}, {"path": "a", "note": None}, True),
        ({"edits": [{"old": "a"}]}, {"edits": [{"old": "a", "all": False}]}, True),
        ({"path": "a"}, {"path": "a", "all": True}, False),
        ({"path": "a"}, {"path": "a", "all": 0}, False),
        ({"path": "a"}, {"path": "a", "note": ""}, False),
        ({"path": "a"}, {"path": "a", "unknown": False}, False),
        ({"path": "a"}, {"path": "b", "all": False}, False),
        ({"all": True}, {"all": False}, False),
        ({"edits": [{}]}, {"edits": [{"all": True}]}, False),
    ],
)
async def test_a_call_that_comes_back_with_its_defaults_is_the_same_call(sampled, repeated, continues):
    tools = [{"type": "function", "function": {"name": "edit", "parameters": SCHEMA}}]
    text = f"<tool_call>{json.dumps({'name': 'edit', 'arguments': sampled})}</tool_call>"
    policy = Policy(scripted_sampler([text.replace(": ", ":  "), "done"]), seed=0)
    await policy.chat(HELLO, tools)
    call = {"type": "function", "function": {"name": "edit", "arguments": repeated}}
    await policy.chat([*HELLO, {"role": "assistant", "content": "", "tool_calls": [call]}, RESULT], tools)
    assert recorded_rollout(policy, Outcome([])).calls[1].parent == (0 if continues else None)
