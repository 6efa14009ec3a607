"""What agents ask of the three APIs beyond plain functions, read back by the official clients' types."""

import json

import pytest
from anthropic.types import Message
from openai.types.chat import ChatCompletion
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.rollouts.gateway.support import ADD, BODIES, FUNCTION, HELLO, SCHEMA, bearer, calls_of, prompt_of
from tests.support.chat_templates import templated, xml
from tests.support.scripted import TOKENIZER
from tests.upstream.agents import calling

SHAPE = {"type": "json_schema", "schema": SCHEMA}
GRAMMAR = {"syntax": "lark", "definition": "start: PATCH"}


@pytest.fixture
def ask(http):
    async def asked(access, route, **body):
        answer = await http.post(
            f"{access.url}/{route}", headers=bearer(access.key), json=BODIES[route] | body
        )
        assert answer.status_code == 200, answer.text
        if body.get("stream"):
            return [json.loads(line[6:]) for line in answer.text.splitlines() if line.startswith("data: {")]
        return answer.json()

    return asked


def parents(access):
    return [call.parent for call in calls_of(access)]


async def test_each_api_stops_at_a_stop_string_and_says_so_in_its_way(rollout, ask):
    access = await rollout(lambda _: "red END blue")
    [choice] = ChatCompletion.model_validate(await ask(access, "chat/completions", stop="END")).choices
    assert (choice.message.content, choice.finish_reason) == ("red ", "stop")
    kept = await ask(access, "chat/completions", stop=["END"], include_stop_str_in_output=True)
    assert kept["choices"][0]["message"]["content"] == "red END"
    response = Response.model_validate(await ask(access, "responses", stop=["END"]))
    assert (response.output_text, response.status) == ("red ", "completed")
    message = Message.model_validate(await ask(access, "messages", stop_sequences=["blue", "END"]))
    assert (message.content[0].text, message.stop_reason, message.stop_sequence) == (
        "red ",
        "stop_sequence",
        "END",
    )
    *_, ending, _ = await ask(access, "messages", stop_sequences=["END"], stream=True)
    assert ending["delta"] == {"stop_reason": "stop_sequence", "stop_sequence": "END"}
    assert [(call.output_ids, call.trained) for call in calls_of(access)] == [
        (TOKENIZER.encode("red END"), True)
    ] * 5


@pytest.mark.parametrize(
    ("route", "asked", "shown"),
    [
        (
            "chat/completions",
            {"response_format": {"type": "json_schema", "json_schema": SHAPE}},
            json.dumps(SCHEMA),
        ),
        ("chat/completions", {"response_format": {"type": "json_object"}}, "one JSON object"),
        (
            "responses",
            {"text": {"format": {**SHAPE, "description": "A sum."}}},
            f"A sum.\n{json.dumps(SCHEMA)}",
        ),
        ("responses", {"text": {"format": {"type": "json_object"}}, "instructions": "Hi."}, "Hi.\n\nGive"),
        ("messages", {"output_config": {"format": SHAPE}}, json.dumps(SCHEMA)),
        ("messages", {"output_format": SHAPE}, json.dumps(SCHEMA)),
    ],
)
async def test_an_output_format_is_shown_once_and_the_trace_goes_on(rollout, ask, route, asked, shown):
    access = await rollout(["red", "blue", "green"])
    await ask(access, route, **asked)
    [field] = BODIES[route]
    await ask(access, route, **asked, **{field: [*HELLO, {"role": "assistant", "content": "red"}, *HELLO]})
    assert prompt_of(access).count(shown) == 1 and parents(access) == [None, 0]
    await ask(access, route, response_format={"type": "text"})
    assert "JSON" not in prompt_of(access)


@pytest.mark.parametrize("stored", [False, True])
async def test_namespaces_custom_tools_and_tool_search_make_one_trace(rollout, ask, stored):
    patch = {"type": "custom", "name": "patch", "format": {"type": "grammar", **GRAMMAR}}
    maths = {
        "type": "namespace",
        "name": "maths",
        "description": "Sums.",
        "tools": [{"type": "function", **FUNCTION}],
    }
    hidden = {"type": "function", "name": "hidden", "defer_loading": True}
    tools = [patch, hidden, {"type": "tool_search", "execution": "client"}, {"type": "web_search"}]
    replies = [
        calling("tool_search", query="sum"),
        calling("maths__add", a=1),
        calling("patch", input="x\n"),
        "red",
    ]
    access, items, request, made = await rollout(replies), [*HELLO], {}, []
    for result in (
        {"type": "tool_search_output", "tools": [maths]},
        {"type": "function_call_output", "output": "1"},
        {"type": "custom_tool_call_output", "output": "ok"},
    ):
        events = await ask(access, "responses", input=items, tools=tools, stream=True, **request)
        response = TypeAdapter(list[ResponseStreamEvent]).validate_python(events)[-1].response
        made += response.output
        result = {**result, "call_id": made[-1].call_id}
        items = [result] if stored else [*items, made[-1].to_dict(), result]
        request = {"previous_response_id": response.id} if stored else {}
    await ask(access, "responses", input=items, tools=tools, **request)
    search, function, custom = made
    assert (search.type, search.arguments) == ("tool_search_call", {"query": "sum"})
    assert (function.namespace, function.name, custom.name, custom.input) == ("maths", "add", "patch", "x\n")
    assert "start: PATCH" in prompt_of(access, 0) and '"maths__add", "description": "Sums.' in prompt_of(
        access, 1
    )
    assert "hidden" not in prompt_of(access) and "web_search" not in prompt_of(access)
    assert parents(access) == [None, 0, 1, 2]


async def test_additional_tools_are_listed_at_the_start_and_defined_in_place_later(rollout, ask):
    access = await rollout(["red", calling("late")])
    first, late = (
        {"type": "additional_tools", "tools": [{"type": "function", "name": n}]} for n in ("early", "late")
    )
    await ask(access, "responses", input=[first, *HELLO])
    reply = {"role": "assistant", "content": "red"}
    answer = await ask(access, "responses", input=[first, *HELLO, reply, late, *HELLO])
    assert '"early"' in prompt_of(access, 0) and '"late"' in prompt_of(access, 1)
    assert answer["output"][0]["name"] == "late" and parents(access) == [None, 0]


async def test_chat_completions_takes_a_custom_tool(rollout, ask):
    access = await rollout([calling("patch", input="x"), "red"])
    tools = [
        {"type": "custom", "custom": {"name": "patch", "format": {"type": "grammar", "grammar": GRAMMAR}}}
    ]
    message = (
        ChatCompletion.model_validate(await ask(access, "chat/completions", tools=tools)).choices[0].message
    )
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "ok"}
    await ask(access, "chat/completions", tools=tools, messages=[*HELLO, message.to_dict(), result])
    assert message.tool_calls[0].custom.input == "x" and "start: PATCH" in prompt_of(access)
    assert parents(access) == [None, 0]


async def test_a_tool_reference_defines_a_deferred_tool_whose_schema_then_applies(rollout, ask):
    replies = [xml().replace("save", "search"), xml(count=3), "red"]
    access = await rollout(replies, tokenizer=templated("qwen3_coder"))
    schema = {"properties": {"count": {"type": "integer"}, "force": {"default": False}}}
    tools, messages = [{"name": "search", "input_schema": {}}], [*HELLO]
    for turn, content in enumerate(([{"type": "tool_reference", "tool_name": "save"}], "ok")):
        system = [{"type": "text", "text": text} for text in (f"x-anthropic-billing-header: {turn}", "Hi.")]
        [use] = (await ask(access, "messages", tools=tools, messages=messages, system=system))["content"]
        repeated = {**use, "input": {**use["input"], "force": False}} if turn else use
        result = {"type": "tool_result", "tool_use_id": use["id"], "content": content}
        messages += [{"role": "assistant", "content": [repeated]}, {"role": "user", "content": [result]}]
        tools = [tools[0], {"name": "save", "input_schema": schema, "defer_loading": True}]
    await ask(access, "messages", tools=tools, messages=messages, system="Hi.")
    assert use["input"] == {"count": 3} and parents(access) == [None, 0, 1]
    assert [json.dumps(schema) in prompt_of(access, index) for index in (0, 1)] == [False, True]


async def test_deferred_tools_are_listed_where_the_search_would_be_the_servers(rollout, ask):
    access = await rollout(lambda _: ADD)
    own = {"name": "add", "input_schema": SCHEMA, "defer_loading": True}
    await ask(access, "messages", tools=[{"type": "tool_search_tool_regex_20251119"}, own])
    own = {"type": "function", **FUNCTION, "defer_loading": True}
    await ask(access, "responses", tools=[{"type": "tool_search"}, own])
    assert all(json.dumps(SCHEMA) in prompt_of(access, index) for index in (0, 1))


async def test_a_system_message_may_add_and_remove_tools(rollout, ask):
    access = await rollout([ADD])
    defined = {"type": "tool_definition", "definition": {"name": "add", "input_schema": SCHEMA}}
    changes = [
        {"type": "tool_addition", "tool": defined},
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "old"}},
    ]
    answer = await ask(access, "messages", messages=[*HELLO, {"role": "system", "content": changes}])
    assert json.dumps(SCHEMA) in prompt_of(access) and "no longer use old" in prompt_of(access)
    assert answer["stop_reason"] == "tool_use"


async def test_an_agent_can_learn_the_context_length(rollout, http):
    access = await rollout([], context_length=777, max_tokens=55)
    [card] = (await http.get(f"{access.url}/models", headers=bearer(access.key))).json()["data"]
    assert card["max_model_len"] == card["max_input_tokens"] == 777
    assert access.limit_variables == {
        "COPPICE_CONTEXT_TOKENS": "777",
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": "777",
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": "55",
    }
