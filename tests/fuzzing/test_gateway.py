"""Schemathesis against a real gateway. A request is answered or refused, and never fails its rollout."""

import functools
import json

import pytest
import schemathesis

from rollouts import Outcome
from rollouts.gateway.server import Gateway
from rollouts.policy import recorded_rollout
from tests.fuzzing.cases import chance, crossed, generated, spoiled
from tests.fuzzing.effort import deadline
from tests.fuzzing.gateway_schema import BODIES, SCHEMA
from tests.rollouts.gateway.support import FUNCTION, HELLO, bearer, plain_client, policy
from tests.support.chat_templates import CALLS, templated
from webapp.fields import ExactJSONField
from webapp.trajectories.transcripts import written_by

pytestmark = [pytest.mark.full, deadline]

PARAMETERS = {
    "properties": {"text": {"anyOf": [{"$ref": "#/$defs/a"}, {"type": ["string"]}, {"enum": ["a"]}]}},
    "$defs": {"a": {"type": "integer"}},
}
TOOL, CALL = (
    FUNCTION | {"name": "save", "parameters": PARAMETERS},
    {"name": "save", "arguments": '{"text": "a"}'},
)
ANTHROPIC = {
    "system": "Help.",
    "messages": [
        *HELLO,
        {
            "role": "assistant",
            "content": [{"type": "tool_use", "id": "1", "name": "save", "input": {"a": 1}}],
        },
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "3"}]},
    ],
    "tools": [{"name": "save", "input_schema": PARAMETERS}],
}
VALID = {
    "chat/completions": {
        "messages": [
            *HELLO,
            {"role": "assistant", "content": None, "tool_calls": [{"id": "1", "function": CALL}]},
            {"role": "tool", "tool_call_id": "1", "content": "3"},
        ],
        "tools": [{"type": "function", "function": TOOL}],
    },
    "responses": {
        "input": [
            *HELLO,
            {"type": "function_call", "call_id": "1", **CALL},
            {"type": "function_call_output", "call_id": "1", "output": "3"},
        ],
        "tools": [{"type": "function", **TOOL}],
    },
    "messages": ANTHROPIC,
    "messages/count_tokens": ANTHROPIC,
}


@functools.cache
def bodies_for(route):
    operation = schemathesis.openapi.from_dict(SCHEMA)[f"/{route}"]["POST"]
    rng, valid = chance(operation), VALID[route]
    made = [case.body for case in generated(operation, 25)]
    mixed = [crossed(valid, each, rng) for each in made]
    return [valid, *made, *mixed, *(spoiled(each, rng) for each in mixed + [valid] * len(made))]


@pytest.mark.parametrize("route", BODIES)
@pytest.mark.parametrize("family", ["smollm2", "qwen3_coder"])
async def test_no_request_causes_a_server_error(route, family, monkeypatch):
    monkeypatch.delenv("COPPICE_GATEWAY_BIND", raising=False)
    monkeypatch.delenv("COPPICE_GATEWAY_URL", raising=False)
    answered = 0
    played = policy(lambda _: CALLS[family], tokenizer=templated(family))
    async with Gateway() as gateway, plain_client() as http, gateway.access(played) as access:
        for body in bodies_for(route):
            content = body if isinstance(body, bytes) else json.dumps(body, default=repr)
            response = await http.post(f"{access.url}/{route}", content=content, headers=bearer(access.key))
            assert response.status_code in (200, 400), content
            assert response.is_success or response.json()["error"]["message"]
            answered += response.is_success
    assert answered > len(bodies_for(route)) / 10, "too few requests got as far as the model"
    rollout = recorded_rollout(played, Outcome([]))
    written_by(rollout)
    ExactJSONField().get_prep_value([call.messages for call in rollout.calls])
