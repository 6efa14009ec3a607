import json

import openai
import pytest
from openai.types.chat import ChatCompletion
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.rollouts.gateway.support import ADD, FUNCTION, HELLO, SCHEMA, calls_of, prompt_of
from tests.support.chat_templates import templated
from tests.support.scripted import TOKENIZER

both_ways = pytest.mark.parametrize("stream", [False, True])
CHAT_TOOLS = [{"type": "function", "function": FUNCTION}]
TOOLS = [{"type": "function", **FUNCTION}]


@pytest.fixture
def connect(rollout, cleanup):
    async def connected(replies, **options):
        access = await rollout(replies, **options)
        client = openai.AsyncOpenAI(base_url=access.url, api_key=access.key, max_retries=0)
        return access, await cleanup.enter_async_context(client)

    return connected


async def complete(client, stream, **request):
    if not stream:
        completion = await client.chat.completions.create(model="policy", **request)
        return ChatCompletion.model_validate(completion.to_dict())
    usage = {"include_usage": True}
    async with client.chat.completions.stream(model="policy", stream_options=usage, **request) as events:
        return await events.until_done() and events.current_completion_snapshot


async def respond(client, stream, **request):
    if not stream:
        return Response.model_validate((await client.responses.create(model="policy", **request)).to_dict())
    async with client.responses.stream(model="policy", **request) as events:
        return await events.get_final_response()


@both_ways
async def test_a_chat_with_a_tool_is_one_trace(connect, stream):
    access, client = await connect([ADD, "three"])
    first = await complete(client, stream, messages=HELLO, tools=CHAT_TOOLS)
    [call] = first.choices[0].message.tool_calls
    assert (first.choices[0].finish_reason, call.function.name) == ("tool_calls", "add")
    assert json.loads(call.function.arguments) == {"a": 1, "b": 2}

    history = [*HELLO, first.choices[0].message, {"role": "tool", "tool_call_id": call.id, "content": "3"}]
    second = await complete(client, stream, messages=history, tools=CHAT_TOOLS)
    assert (second.choices[0].message.content, second.choices[0].finish_reason) == ("three", "stop")
    calls = calls_of(access)
    assert [(each.parent, each.trained) for each in calls] == [(None, True), (0, True)]
    assert ADD in prompt_of(access) and json.dumps(SCHEMA) in prompt_of(access)
    usage = second.usage
    assert (usage.prompt_tokens, usage.total_tokens) == (len(calls[1].prompt_ids), len(calls[1].ids))


@both_ways
async def test_the_run_decides_how_a_reply_is_sampled(connect, stream):
    _, client = await connect(["xyzzy"], max_tokens=3)
    [choice] = (await complete(client, stream, messages=HELLO, max_tokens=1)).choices
    assert (choice.message.content, choice.finish_reason) == ("xyz", "length")


@both_ways
async def test_a_malformed_call_arrives_as_text(connect, stream):
    broken = ADD.replace(",", "")
    access, client = await connect([broken])
    [choice] = (await complete(client, stream, messages=HELLO, tools=CHAT_TOOLS)).choices
    assert (choice.message.content, choice.message.tool_calls, choice.finish_reason) == (broken, None, "stop")
    assert calls_of(access)[0].trained


async def test_token_ids_and_logprobs_are_the_recorded_ones(connect):
    access, client = await connect(["red blue", "green", "red"])
    request = {
        "model": "policy",
        "messages": HELLO,
        "logprobs": True,
        "extra_body": {"return_token_ids": True},
    }
    whole = await client.chat.completions.create(**request)
    [choice], [call] = whole.choices, calls_of(access)
    assert whole.prompt_token_ids == choice.message.prompt_token_ids == call.prompt_ids
    assert choice.token_ids == choice.message.generation_token_ids == call.output_ids
    assert (
        [each.logprob for each in choice.logprobs.content]
        == choice.message.generation_log_probs
        == call.logprobs
    )
    assert "".join(each.token for each in choice.logprobs.content) == "red blue<|im_end|>"

    request["messages"] = [*HELLO, choice.message.to_dict(), *HELLO]
    chunks = [chunk async for chunk in await client.chat.completions.create(**request, stream=True)]
    call = calls_of(access)[1]
    assert call.parent == 0 and chunks[0].prompt_token_ids == call.prompt_ids
    assert [id_ for chunk in chunks for id_ in getattr(chunk.choices[0], "token_ids", [])] == call.output_ids

    request["extra_body"] = {"return_tokens_as_token_ids": True}
    [choice] = (await client.chat.completions.create(**request)).choices
    assert choice.logprobs.content[-1].token == f"token_id:{TOKENIZER.eos_token_id}"
    assert choice.message.generation_token_ids == calls_of(access)[2].output_ids


@both_ways
@pytest.mark.parametrize("history", ["items", "references", "previous_response_id"])
async def test_responses_with_reasoning_and_a_tool_are_one_trace(connect, stream, history):
    replies = [f"<think>\nhm\n</think>\n\nLet me add.\n{ADD}", "three"]
    access, client = await connect(replies, tokenizer=templated("qwen3"))
    request = {"instructions": "Be brief.", "tools": TOOLS}
    first = await respond(client, stream, input="hello", **request)
    thought, _, call = first.output
    assert (thought.content[0].text, first.output_text) == ("hm", "Let me add.")
    assert (call.name, json.loads(call.arguments)) == ("add", {"a": 1, "b": 2})

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "3"}
    references = [{"type": "item_reference", "id": item.id} for item in first.output]
    request |= {
        "items": {"input": [*HELLO, *first.output, result]},
        "references": {"input": [*HELLO, *references, result]},
        "previous_response_id": {"input": [result], "previous_response_id": first.id},
    }[history]
    second = await respond(client, stream, **request)
    calls = calls_of(access)
    assert (second.output_text, second.status, calls[1].parent) == ("three", "completed", 0)
    assert (second.usage.input_tokens, second.usage.total_tokens) == (
        len(calls[1].prompt_ids),
        len(calls[1].ids),
    )
    assert prompt_of(access).count("Be brief.") == 1 and json.dumps(SCHEMA) in prompt_of(access)


async def test_every_streamed_response_event_fits_the_official_types(connect):
    _, client = await connect([f"<think>\nhm\n</think>\n\nSo.{ADD}"], tokenizer=templated("qwen3"))
    stream = await client.responses.create(model="policy", input="hello", tools=TOOLS, stream=True)
    adapter = TypeAdapter(ResponseStreamEvent)
    events = [adapter.validate_python(event.to_dict()) async for event in stream]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    deltas = [event.delta for event in events if event.type.endswith(".delta")]
    assert deltas == ["hm", "So.", '{"b": 2.0, "a": 1}']


async def test_a_response_that_was_cut_off_is_incomplete(connect):
    _, client = await connect(["xyzzy"], max_tokens=3)
    response = await respond(client, False, input="hello")
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")


async def test_a_response_is_unknown_to_other_rollouts(connect):
    (_, ours), (_, theirs) = await connect(["red"]), await connect(["blue"])
    first = await respond(ours, False, input="hello")
    with pytest.raises(openai.BadRequestError) as raised:
        await respond(theirs, False, input="more", previous_response_id=first.id)
    assert raised.value.param == "previous_response_id"


@both_ways
async def test_overflow_is_worded_as_openai_words_it(connect, stream):
    access, client = await connect(["red"], context_length=40)
    long = [{"role": "user", "content": "x" * 50}]
    with pytest.raises(openai.BadRequestError, match="maximum context length is 40 tokens") as raised:
        await complete(client, stream, messages=long)
    assert raised.value.code == "context_length_exceeded" and access.context_full
    with pytest.raises(openai.BadRequestError, match="exceeds the context window"):
        await respond(client, stream, input=long)
    await complete(client, stream, messages=HELLO)
    assert not access.context_full and len(calls_of(access)) == 1


async def test_models_are_listed_for_the_right_key_only(connect):
    access, client = await connect([])
    assert [model.id async for model in client.models.list()] == [access.model]
    assert (await client.models.retrieve(access.model)).id == access.model
    with pytest.raises(openai.AuthenticationError):
        await client.with_options(api_key="sk-wrong").models.list()
