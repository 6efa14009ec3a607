"""Tool calls, reasoning and history under the templates of real models."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollouts import Outcome, Policy
from rollouts.chat.format import ChatFormat
from rollouts.policy import recorded_rollout
from rollouts.types import Call
from tests.support.chat_templates import CALLS, HERMES, LLAMA, templated, xml
from tests.support.scripted import play, python_reward, scripted_sampler

HELLO = [{"role": "user", "content": "hello"}]
RESULT = {"role": "tool", "name": "save", "content": "42"}
TYPES = {"text": "string", "force": "boolean", "count": "integer", "tags": "array"}
SCHEMA = {"type": "object", "properties": {name: {"type": kind} for name, kind in TYPES.items()}}
TOOLS = [{"type": "function", "function": {"name": "save", "description": "Saves.", "parameters": SCHEMA}}]


def policy_for(template, replies):
    return Policy(scripted_sampler(replies, templated(template), max_tokens=512), seed=0)


async def reply_to(template, text):
    return await policy_for(template, [text]).chat(HELLO, TOOLS)


async def two_turns(template, text, following):
    policy = policy_for(template, [text, "done"])
    reply = await policy.chat(HELLO, TOOLS)
    await policy.chat([*HELLO, reply.message, following], TOOLS)
    return reply, *recorded_rollout(policy, Outcome([])).calls


@pytest.mark.parametrize("template", CALLS)
async def test_a_tool_call_is_read_and_its_result_continues_the_sampled_ids(template):
    reply, first, second = await two_turns(template, CALLS[template], RESULT)
    assert [(call.name, call.arguments, call.error) for call in reply.tool_calls] == [
        ("save", {"text": "a"}, None)
    ]
    assert CALLS[template] in (reply.text, templated(template).decode(first.output_ids))
    assert reply.message["content"] == ""
    assert reply.message.get("reasoning_content") == ("hm" if "hm" in reply.text else None)
    assert second.parent == 0
    added = second.prompt_ids[len(first.ids) :]
    afresh = ChatFormat(templated(template)).render([*HELLO, reply.message, RESULT], TOOLS)
    assert "42" in templated(template).decode(added)
    assert afresh[-len(added) - 1 :] == [first.output_ids[-1], *added]


async def test_the_newline_after_qwen3s_turn_is_in_the_prompt_and_not_in_the_loss():
    _, first, second = await two_turns("qwen3", CALLS["qwen3"], RESULT)
    decode = templated("qwen3").decode
    assert decode(first.output_ids).endswith("</tool_call><|im_end|>")
    assert decode(second.prompt_ids[len(first.ids) :]).startswith("\n<|im_start|>user\n<tool_response>\n42")


@pytest.mark.parametrize("reasoning", ["pondering", "red", ""])
async def test_each_reply_is_trained_under_what_it_saw_where_reasoning_is_dropped(reasoning):
    text = f"<think>\n{reasoning}\n</think>\n\nred"
    _, first, second = await two_turns("qwen3", text, HELLO[0])
    decode = templated("qwen3").decode
    assert [(call.parent, call.trained) for call in (first, second)] == [(None, True), (None, True)]
    assert decode(first.output_ids) == f"{text}<|im_end|>"
    assert "assistant\nred<|im_end|>" in decode(second.prompt_ids) and "think>" not in decode(
        second.prompt_ids
    )


@pytest.mark.parametrize(("sent", "parent"), [(None, 0), (" hm\n", 0), ("edited", None)])
async def test_reasoning_may_be_left_out_by_a_client_but_an_edit_branches(sent, parent):
    policy = policy_for("qwen3", [CALLS["qwen3"], "done"])
    reply = await policy.chat(HELLO, TOOLS)
    await policy.chat([*HELLO, {**reply.message, "reasoning_content": sent}, RESULT], TOOLS)
    assert recorded_rollout(policy, Outcome([])).calls[1].parent == parent


@pytest.mark.parametrize(("template", "opening"), [("qwen3", "<think>\n"), ("qwen3_thinking_2507", "")])
async def test_a_call_within_unfinished_reasoning_is_no_call(template, opening):
    reply = await reply_to(template, f"{opening}Perhaps {HERMES}")
    assert reply.message == {"role": "assistant", "content": "", "reasoning_content": f"Perhaps {HERMES}"}


async def test_reasoning_stays_in_the_content_where_the_template_has_no_field_for_it():
    reply, _, second = await two_turns("qwen2_5", "<think>hm</think>red", HELLO[0])
    assert (reply.message["content"], second.parent) == ("<think>hm</think>red", 0)


COUNTING_TOOL = '''
class Disk:
    def __init__(self):
        self.saved = 0

    def save(self, text: str) -> str:
        """Saves.

        Args:
            text: What to save.
        """
        self.saved += 1
        return "SAVED"
'''


@pytest.mark.parametrize(
    ("template", "text"),
    [
        ("qwen3", HERMES.replace(",", "")),
        ("qwen3", HERMES[:-18]),
        ("qwen3_coder", xml(text="a")[:-30]),
        ("qwen3_coder", xml(text="a", force="true").replace("</parameter>", "", 1)),
        ("llama3_1", LLAMA.replace(",", "")),
        ("llama3_1", LLAMA[:-4]),
    ],
)
async def test_a_malformed_call_is_not_run_and_the_model_is_told(template, text):
    [rollout] = await play(
        [text],
        sampler=scripted_sampler([text, "sorry"], templated(template)),
        provider={"kind": "tools", "code": COUNTING_TOOL},
        rewards=[python_reward("def reward(completion):\n    return float(completion == 'sorry')")],
    )
    _, said, told, _ = rollout.messages
    assert said == {"role": "assistant", "content": text}
    assert told["content"].startswith("Error: ") and "tool call" in told["content"]
    assert rollout.reward == 1 and [call.trained for call in rollout.calls] == [True, True]


async def test_the_schema_decides_the_types_of_an_xml_call():
    first = xml(text="true", force="true", count="7", tags='["a"]')
    reply = await reply_to("qwen3_coder", f"Saving.\n\n{first}\n{xml(text='    indented')}\n{xml()}")
    assert reply.message["content"] == "Saving."
    assert json.dumps([call.arguments for call in reply.tool_calls]) == json.dumps(
        [{"text": "true", "force": True, "count": 7, "tags": ["a"]}, {"text": "    indented"}, {}]
    )


async def test_an_xml_parameter_may_be_typed_by_reference():
    place = {"anyOf": [{"$ref": "#/$defs/Place"}, {"type": "null"}]}
    schema = {"$defs": {"Place": {"type": "object"}}, "type": "object", "properties": {"place": place}}
    tools = [{"type": "function", "function": {"name": "save", "parameters": schema}}]
    reply = await policy_for("qwen3_coder", [xml(place='{"x": 1}')]).chat(HELLO, tools)
    assert reply.tool_calls[0].arguments == {"place": {"x": 1}}


@pytest.mark.parametrize(
    ("parameter", "written", "value"),
    [
        ({"enum": [1, 2]}, "2", 2),
        ({"enum": ["1", "2"]}, "2", "2"),
        ({"enum": ["auto", 0.5, None]}, "0.5", 0.5),
        ({"const": True}, "true", True),
        ({"allOf": [{"$ref": "#/definitions/Level"}]}, "3", 3),
        ({"oneOf": [{"const": "all"}, {"$ref": "#/definitions/Level"}]}, "3", 3),
        ({"$ref": "#/definitions/Loop"}, "[]", []),
        ({"$ref": "#/definitions/Absent"}, "3", "3"),
        ({"type": "integer", "nullable": True}, "null", None),
    ],
)
async def test_an_xml_parameter_may_be_typed_without_a_type(parameter, written, value):
    loop = {"anyOf": [{"$ref": "#/definitions/Loop"}, {"type": "array"}]}
    schema = {"definitions": {"Level": {"enum": [3]}, "Loop": loop}, "properties": {"it": parameter}}
    tools = [{"type": "function", "function": {"name": "save", "parameters": schema}}]
    reply = await policy_for("qwen3_coder", [xml(it=written)]).chat(HELLO, tools)
    assert json.dumps(reply.tool_calls[0].arguments) == json.dumps({"it": value})


@pytest.mark.parametrize("template", CALLS)
async def test_an_argument_may_hold_the_tag_that_ends_reasoning(template):
    text = (
        CALLS[template]
        .replace('"a"', '"a</think>b"')
        .replace("\na\n", "\na</think>b\n")
        .replace(">a<", ">a</think>b<")
    )
    assert [call.arguments for call in (await reply_to(template, text)).tool_calls] == [
        {"text": "a</think>b"}
    ]


async def test_a_call_within_reasoning_that_stays_in_the_content_is_no_call():
    reasoning = f"<think>Perhaps {HERMES}</think>"
    reply = await reply_to("qwen2_5", reasoning + HERMES.replace('"a"', '"</think>"'))
    assert reply.message["content"] == reasoning
    assert [call.arguments for call in reply.tool_calls] == [{"text": "</think>"}]


@pytest.mark.parametrize("role", ["system", "developer"])
@pytest.mark.parametrize("template", CALLS)
async def test_a_system_message_in_mid_conversation_reaches_the_model(template, role):
    messages = [*HELLO, {"role": "assistant", "content": "red"}, {"role": role, "content": "Hurry."}, *HELLO]
    tokenizer = templated(template)
    assert "Hurry." in tokenizer.decode(ChatFormat(tokenizer).render(messages, TOOLS))


@pytest.mark.parametrize(("template", "role"), [("qwen2_5", "system"), ("qwen3_5_nothink", "user")])
async def test_it_becomes_user_text_only_where_the_template_refuses_it(template, role):
    _, _, second = await two_turns(template, "red", {"role": "system", "content": "Hurry."})
    assert f"<|im_start|>{role}\nHurry.<|im_end|>" in templated(template).decode(second.prompt_ids)


async def test_llamas_answer_in_json_is_not_taken_for_a_call():
    reply = await reply_to("llama3_1", '{"name": "Ada", "age": 36}')
    assert (reply.message["content"], reply.tool_calls) == (reply.text, [])


@pytest.mark.parametrize(("length", "stop_reason"), [(60, "length"), (32, "length"), (31, "stop")])
async def test_a_reply_is_fitted_to_the_window_and_keeps_its_reward(length, stop_reason):
    tokenizer = templated("qwen3")
    overhead = len(ChatFormat(tokenizer).render([{"role": "user", "content": ""}], []))
    [rollout] = await play(
        ["x" * length],
        sampler=scripted_sampler(["x" * length], tokenizer, max_tokens=64, context_length=512),
        prompt={"user": "x" * (480 - overhead)},
        rewards=[python_reward("def reward(completion):\n    return len(completion)")],
    )
    [call] = rollout.calls
    assert (len(call.prompt_ids), len(call.output_ids)) == (480, 32)
    assert (rollout.stop_reason, rollout.reward) == (stop_reason, min(length, 32))


PIECES = [
    *("<tool_call>", "</tool_call>", "<think>", "</think>", "<|python_tag|>", "<|im_end|>", "<|eot_id|>"),
    *("<function=save>", "</function>", "<parameter=count>", "<parameter=tags>", "</parameter>"),
    *('{"name": ', '"save"', ', "arguments": ', ', "parameters": ', "{", "}", "[" * 2000, "]", "\n"),
    *("NaN", "[1e999]", "9" * 5000, '"\\ud800"', HERMES, LLAMA),
]
noise = st.lists(st.sampled_from(PIECES) | st.text(max_size=3), max_size=8).map("".join)
replies = (
    noise | st.builds(xml, count=noise, tags=noise) | noise.map(lambda text: HERMES.replace('"a"', text))
)


@pytest.mark.parametrize("template", ["smollm2", "qwen3", "qwen3_coder", "llama3_1"])
def test_whatever_is_sampled_can_be_parsed_stored_and_rendered_again(template):
    tokenizer = templated(template)
    chat = ChatFormat(tokenizer)

    @settings(max_examples=80)
    @given(replies)
    def check(text):
        reply = chat.parse(Call([], tokenizer.encode(text), [], [], finish_reason="length"), TOOLS)
        assert reply.text == text
        json.dumps(reply.message, allow_nan=False)
        assert chat.render([*HELLO, reply.message, RESULT], TOOLS)

    check()


@pytest.mark.parametrize("template", ["lfm2_v2", "phi4_mini", "gemma4", "mistral_large_4", "llama3_1"])
def test_the_generic_format_asks_for_hermes_calls_but_of_qwen_and_llama(template):
    own, generic = (ChatFormat(templated(template), tool_call_format=each) for each in ("auto", "generic"))
    asks = ['<tool_call>{"name"' in each.decode(each.render(HELLO, TOOLS)) for each in (own, generic)]
    assert asks == [False, template != "llama3_1"]
