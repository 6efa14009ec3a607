"""Who may call, and what becomes of bad input."""

import copy
import random

import pytest

from rollouts.gateway.routes import MAX_BODY_BYTES
from tests.rollouts.gateway.support import (
    BODIES,
    FUNCTION,
    HELLO,
    SCHEMA,
    bearer,
    calls_of,
    policy,
    prompt_of,
)
from tests.support.chat_templates import templated

CHAT = BODIES["chat/completions"]
CALL = {"id": "c", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
TEXT = [{"type": "text", "text": "hello"}]
RICH_BODIES = {
    "chat/completions": {
        "messages": [
            {"role": "user", "content": TEXT},
            {"role": "assistant", "content": None, "reasoning_content": "hm", "tool_calls": [CALL]},
            {"role": "tool", "tool_call_id": "c", "content": "1"},
        ],
        "tools": [{"type": "function", "function": FUNCTION}],
        **{"logprobs": True, "top_logprobs": 2, "stream_options": {"include_usage": True}},
        **{"stop": ["x"], "response_format": {"type": "json_schema", "json_schema": {"schema": {}}}},
    },
    "responses": {
        "input": [
            {"type": "message", "role": "user", "content": TEXT},
            {"type": "reasoning", "summary": TEXT},
            {"type": "function_call", "call_id": "c", **CALL["function"]},
            {"type": "function_call_output", "call_id": "c", "output": "1"},
            {"type": "custom_tool_call", "call_id": "d", "name": "run", "namespace": "n", "input": "x"},
            {"type": "tool_search_output", "call_id": "d", "tools": [{"type": "function", "name": "f"}]},
        ],
        "tools": [
            {"type": "function", **FUNCTION},
            {"type": "namespace", "name": "n", "tools": [{"type": "custom", "name": "run"}]},
        ],
        **{"instructions": "Be brief.", "previous_response_id": None},
    },
    "messages": {
        "messages": [
            {"role": "user", "content": TEXT},
            {"role": "assistant", "content": [{"type": "tool_use", "id": "c", "name": "add", "input": {}}]},
            {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "c", "content": TEXT}]},
            {"role": "user", "content": [{"type": "tool_reference", "tool_name": "add"}]},
        ],
        "tools": [{"name": "add", "input_schema": SCHEMA}],
        "system": TEXT,
    },
}


def user(content):
    return [{"role": "user", "content": content}]


async def test_each_way_of_naming_a_rollout_reaches_it_alone(gateway, rollout, http):
    access, other = await rollout(lambda _: "red"), await rollout([])
    own, shared = access.key, gateway.accesses.shared_key
    ways = [
        (access.path, bearer(own), {}),
        (access.path, {"x-api-key": own, **bearer("for another service")}, {}),
        (access.path, bearer(shared), {}),
        (f"/ng-rollout/{access.id}", bearer(shared), {}),
        (f"/ng-rollout/{access.id}", bearer(own), {}),
        ("", bearer(own), {"user": other.id}),
        ("", bearer(shared), {"user": access.id}),
        ("", bearer(shared), {"metadata": {"rollout_id": access.id}, "user": "someone"}),
    ]
    for route, body in BODIES.items():
        for path, headers, naming in ways:
            answer = await http.post(f"{access.origin}{path}/v1/{route}", headers=headers, json=body | naming)
            assert answer.status_code == 200, (route, path, naming)
    assert (len(calls_of(access)), len(calls_of(other))) == (3 * len(ways), 0)


async def test_wrong_and_dead_keys_are_refused(gateway, rollout, http):
    access, other, shared = await rollout([]), await rollout([]), gateway.accesses.shared_key
    async with gateway.access(policy([])) as dead:
        pass
    for path, headers, naming in [
        (access.path, {}, {}),
        (access.path, bearer(other.key), {}),
        (access.path, {"x-api-key": b"\xff"}, {}),
        (dead.path, bearer(dead.key), {}),
        (dead.path, bearer(shared), {}),
        ("", bearer(dead.key), {"user": access.id}),
        ("", bearer(shared), {}),
        ("", bearer(shared), {"user": dead.id}),
    ]:
        answer = await http.post(
            f"{access.origin}{path}/v1/chat/completions", headers=headers, json=CHAT | naming
        )
        assert (answer.status_code, answer.json()["error"]["code"]) == (401, "invalid_api_key")


@pytest.mark.parametrize(
    ("route", "change", "field"),
    [
        ("chat/completions", {"messages": []}, "messages"),
        ("chat/completions", {"messages": [{"role": "robot", "content": ""}]}, "messages[0].role"),
        ("chat/completions", {"messages": user(None)}, "messages[0].content"),
        ("chat/completions", {"messages": user([{"type": "input_audio"}])}, "messages[0].content[0].type"),
        ("chat/completions", {"n": 2}, "n"),
        ("chat/completions", {"stream": "yes"}, "stream"),
        ("chat/completions", {"functions": [FUNCTION]}, "functions"),
        ("chat/completions", {"tools": [{"type": "function", "function": {}}]}, "tools[0].function.name"),
        ("responses", {"input": user([{"type": "input_file"}])}, "input[0].content[0].type"),
        (
            "responses",
            {"input": [{"type": "function_call", "call_id": "c", "name": "f", "arguments": "{"}]},
            "input[0].arguments",
        ),
        ("responses", {"input": [{"type": "item_reference", "id": "msg_0"}]}, "input[0].id"),
        ("responses", {"tools": [{"type": "code_interpreter"}]}, "tools[0].type"),
        (
            "responses",
            {"tools": [{"type": "namespace", "name": "n", "tools": [{}]}]},
            "tools[0].tools[0].type",
        ),
        ("responses", {"text": {"format": {"type": "json_schema", "schema": "x"}}}, "text.format.schema"),
        ("chat/completions", {"stop": [1]}, "stop"),
        ("chat/completions", {"stop": "x" * 257}, "stop"),
        ("messages", {"stop_sequences": ["x"] * 65}, "stop_sequences"),
        ("messages", {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools[0].type"),
        ("messages", {"messages": user([{"type": "document"}])}, "messages[0].content[0].type"),
        ("messages", {"messages": [*HELLO, {"role": "assistant", "content": "Sure"}]}, "messages"),
        ("messages", {"tools": [{"name": "add"}]}, "tools[0].input_schema"),
    ],
)
async def test_bad_input_is_refused_by_its_field(rollout, http, route, change, field):
    access = await rollout([])
    answer = await http.post(f"{access.url}/{route}", headers=bearer(access.key), json=BODIES[route] | change)
    assert answer.status_code == 400 and answer.json()["error"]["message"].startswith(f"{field}: ")


async def test_unreadable_bodies_and_unknown_routes_get_errors_in_json(rollout, http):
    access = await rollout([])
    for content in [
        b"",
        b"[]",
        b"\xff\xff\xff",
        b'{"a": NaN}',
        b"[" * 100_000,
        b'{"a":' * 200 + b"1" + b"}" * 200,
    ]:
        answer = await http.post(f"{access.url}/responses", headers=bearer(access.key), content=content)
        assert (answer.status_code, answer.json()["error"]["param"]) == (400, "body")
    answer = await http.post(
        f"{access.url}/messages", headers=bearer(access.key), content=b" " * (MAX_BODY_BYTES + 1)
    )
    assert (answer.status_code, answer.json()["error"]["type"]) == (413, "request_too_large")
    answer = await http.post(f"{access.url}/embeddings", headers=bearer(access.key), json={})
    assert (answer.status_code, answer.json()["error"]["code"]) == (404, "unknown_url")


@pytest.mark.timeout(10)
async def test_an_enormous_message_overflows_without_being_tokenised(rollout, http):
    access = await rollout([])
    body = {"messages": user("x y" * 5_000_000)}
    answer = await http.post(f"{access.url}/chat/completions", headers=bearer(access.key), json=body)
    assert answer.json()["error"]["code"] == "context_length_exceeded" and access.context_full


async def test_a_conversation_that_the_template_refuses_is_a_400_that_is_remembered(rollout, http):
    access = await rollout([], tokenizer=templated("qwen3_5_think"))
    body = {"messages": [{"role": "system", "content": "Alone."}]}
    answer = await http.post(f"{access.url}/chat/completions", headers=bearer(access.key), json=body)
    assert answer.status_code == 400 and "No user query" in answer.text and not access.failure
    assert "No user query" in access.refusal.message and not access.context_full


async def test_a_body_that_is_not_json_is_remembered_too(rollout, http):
    access = await rollout([])
    answer = await http.post(f"{access.url}/chat/completions", headers=bearer(access.key), content="{")
    assert answer.status_code == 400 and "not valid JSON" in access.refusal.message


async def test_instructions_and_a_developer_message_become_one_system_message(rollout, http):
    access = await rollout(["red"], tokenizer=templated("qwen3_5_think"))
    body = {"instructions": "One.", "input": [{"role": "developer", "content": "Two."}, *HELLO]}
    await http.post(f"{access.url}/responses", headers=bearer(access.key), json=body)
    assert prompt_of(access).startswith("<|im_start|>system\nOne.\n\nTwo.<|im_end|>")


def places(value):
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        yield value, key
        yield from places(value[key])


@pytest.mark.parametrize("route", RICH_BODIES)
async def test_no_value_in_any_place_breaks_the_gateway(rollout, http, route):
    reply = "</think><tool_call><function=add><parameter=a>1</parameter></function></tool_call>"
    access = await rollout(lambda _: reply, tokenizer=templated("qwen3_5_think"))
    chance, statuses = random.Random(0), set()
    body = copy.deepcopy({**RICH_BODIES[route], "model": "policy", "stream": False, "tool_choice": "auto"})
    for holder, key in list(places(body)):
        original = holder[key]
        for holder[key] in chance.sample(
            [None, True, -1, 0.5, "", "\0", [], [[]], [{}], {}, {"type": []}], 5
        ):
            statuses.add(
                (await http.post(f"{access.url}/{route}", headers=bearer(access.key), json=body)).status_code
            )
        holder[key] = original
    assert statuses == {200, 400}
