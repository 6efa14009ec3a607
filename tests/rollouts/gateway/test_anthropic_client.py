import json

import anthropic
import pytest
from anthropic.types import Message

from tests.rollouts.gateway.support import ADD, HELLO, SCHEMA, calls_of, prompt_of
from tests.support.chat_templates import templated

both_ways = pytest.mark.parametrize("stream", [False, True])
TOOLS = [{"name": "add", "description": "Adds.", "input_schema": SCHEMA}]


@pytest.fixture
def connect(rollout, cleanup):
    async def connected(replies, suffix="", **options):
        access = await rollout(replies, **options)
        url = access.url.removesuffix("/v1") + suffix
        client = anthropic.AsyncAnthropic(base_url=url, api_key=access.key, max_retries=0)
        return access, await cleanup.enter_async_context(client)

    return connected


async def create(client, stream, **request):
    request = {"model": "policy", "max_tokens": 1, **request}
    if not stream:
        return Message.model_validate((await client.messages.create(**request)).to_dict())
    async with client.messages.stream(**request) as events:
        return await events.get_final_message()


@both_ways
async def test_messages_with_thinking_and_a_tool_are_one_trace(connect, stream):
    replies = [f"<think>\nhm\n</think>\n\nLet me add.\n{ADD}", "three"]
    access, client = await connect(replies, tokenizer=templated("qwen3"))
    request = {"system": [{"type": "text", "text": "Be brief."}], "tools": TOOLS}
    first = await create(client, stream, messages=HELLO, **request)
    thought, text, use = first.content
    assert (thought.thinking, text.text, first.stop_reason) == ("hm", "Let me add.", "tool_use")
    assert (use.name, use.input) == ("add", {"a": 1, "b": 2})

    result = {"type": "tool_result", "tool_use_id": use.id, "content": [{"type": "text", "text": "3"}]}
    request["messages"] = [
        *HELLO,
        {"role": "assistant", "content": first.content},
        {"role": "user", "content": [result]},
    ]
    counted = await client.messages.count_tokens(model="policy", **request)
    second = await create(client, stream, **request)
    _, call = calls_of(access)
    assert (second.content[0].text, second.stop_reason, call.parent) == ("three", "end_turn", 0)
    assert counted.input_tokens == second.usage.input_tokens == len(call.prompt_ids)
    assert second.usage.output_tokens == len(call.output_ids)
    assert "Be brief." in prompt_of(access) and json.dumps(SCHEMA) in prompt_of(access)


@pytest.mark.parametrize("suffix", ["", "/v1"])
async def test_the_url_works_with_and_without_its_version(connect, suffix):
    access, client = await connect(["xyzzy"], suffix, max_tokens=3)
    message = await create(client, False, messages=HELLO)
    assert (message.content[0].text, message.stop_reason) == ("xyz", "max_tokens")
    assert [model.id async for model in client.models.list()] == [access.model]


@both_ways
async def test_errors_have_anthropics_shape_and_words(connect, stream):
    access, client = await connect([], context_length=40)
    with pytest.raises(anthropic.BadRequestError, match=r"prompt is too long: \d+ tokens > 39 maximum"):
        await create(client, stream, messages=[{"role": "user", "content": "x" * 50}])
    assert access.context_full
    with pytest.raises(anthropic.AuthenticationError) as raised:
        await create(client.with_options(api_key="sk-wrong"), stream, messages=HELLO)
    assert raised.value.body["error"]["type"] == "authentication_error"
