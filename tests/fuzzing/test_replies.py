"""Whatever a model writes is read as reasoning, prose and tool calls, and the conversation can go on."""

import functools
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollouts.chat.format import ChatFormat
from rollouts.types import Call
from tests.fuzzing.effort import deadline, examples
from tests.fuzzing.mutations import mutated
from tests.rollouts.chat.test_templates import HELLO, RESULT, TOOLS
from tests.support.chat_templates import CALLS, templated, xml

pytestmark = [pytest.mark.full, deadline]

FAMILIES = [
    *(
        "smollm2",
        "qwen3",
        "qwen3_thinking_2507",
        "qwen3_coder",
        "qwen3_5_think",
        "llama3_1",
        "gemma3",
        "gemma4",
    ),
    *("gptoss", "mistral_v3", "mistral_large_4", "phi4_mini", "lfm2", "lfm2_v2", "glm4moe", "deepseekv3_v4"),
]
TAGS = ["tool_call", "think", "function", "parameter"]
OPENINGS = [
    "<tool_call>",
    "<think>",
    "<function=save>",
    "<parameter=count>",
    "<parameter=tags>",
    "<|python_tag|>",
    *("<|tool_call>call:save{", '<|"|>', "<|channel>thought", "<channel|>", "<|channel|>final<|message|>"),
    *("[TOOL_CALLS]", "[ARGS]", "[THINK]", "<|tool_call_start|>[save(", "<arg_key>", "<arg_value>"),
    *("<|tool_call|>", "<｜tool▁calls▁begin｜>", "<｜tool▁call▁begin｜>", "```json"),
]
VALUES = [
    "NaN",
    "1e999",
    "9" * 5000,
    "null",
    "true",
    "\\ud800",
    "\\u0000",
    "²",
    '"name":',
    '"arguments":',
    "{name}",
]
PIECES = [*OPENINGS, *(f"</{tag}>" for tag in TAGS), *VALUES, *"\"'{}[]<>=:,\\\n \0", "<|im_end|>"]
ENDS_BY_SPEAKER = {
    "gemma4": ("<|tool_response>", "<turn|>"),
    "gptoss": ("<|call|>", "<|return|>"),
    "glm4moe": ("<|observation|>", "<|user|>"),
}
TYPED = xml(text="a", force="true", count="3", tags='["x", {"y": 1.5}]')


@functools.cache
def chat_format(family):
    return ChatFormat(templated(family))


def sampled(family, text):
    """As an engine would give it: up to the first stop token, or else cut off."""
    chat = chat_format(family)
    ids = templated(family).encode(text, add_special_tokens=False)
    ids = ids[: next((at + 1 for at, token in enumerate(ids) if token in chat.stop_ids), len(ids))]
    finish_reason = "stop" if chat.stop_ids.intersection(ids) else "length"
    return Call(chat.render(HELLO, TOOLS), ids, [0.0] * len(ids), [0] * len(ids), finish_reason=finish_reason)


def may_start_afresh(family, call, reply):
    """What each template is known to rewrite, read from its source. Anything else must be continued."""
    message, is_call = reply.message, "tool_calls" in reply.message
    reasoning, said = message.get("reasoning_content"), message["content"]
    if family in ENDS_BY_SPEAKER and call.finish_reason == "stop":
        after_call, after_answer = ENDS_BY_SPEAKER[family]
        due = after_call if is_call or (reply.tool_calls and family == "glm4moe") else after_answer
        if chat_format(family).decode(call.output_ids[-1:]) != due:
            return True
    match family:
        case "gptoss":  # An answer loses its reasoning and its stop token.
            return not is_call or reasoning == ""
        case "gemma4":  # It keeps reasoning only before a call, and strips channels from an answer.
            return reasoning == "" if is_call else reasoning is not None or "channel" in said
        case "mistral_large_4":
            return reasoning == ""
        case (
            "qwen3_thinking_2507" | "qwen3_5_think"
        ):  # Their prompt opens reasoning, which a user's turn drops.
            return not reply.tool_calls
        case "qwen3" | "glm4moe":
            dropped = reasoning is not None and not (reasoning and reply.tool_calls)
            return dropped or (reasoning is None and "</think>" in said)
    return False


@pytest.mark.parametrize("family", FAMILIES)
@examples(150)
@given(data=st.data())
def test_any_reply_is_read_and_can_be_continued(family, data):
    pieces, chat = st.sampled_from(PIECES), chat_format(family)
    originals = st.sampled_from([CALLS[family], CALLS[family] * 2, f"hm</think>{TYPED}"])
    text = data.draw(originals | mutated(originals, pieces) | st.lists(pieces, max_size=12).map("".join))
    text += data.draw(st.sampled_from([templated(family).eos_token, ""]))
    reply = chat.parse(call := sampled(family, text), TOOLS)
    assert reply.text == text if call.finish_reason == "length" else text.startswith(reply.text)
    json.dumps(reply.message, allow_nan=False)
    assert all(isinstance(each.arguments, dict) and isinstance(each.name, str) for each in reply.tool_calls)
    following = RESULT if reply.tool_calls else {"role": "user", "content": "42"}
    conversation = [*HELLO, reply.message, following]
    added = chat.ids_after(call, 1, conversation, TOOLS)
    afresh = chat.render(conversation, TOOLS)
    assert "42" in chat.decode(afresh[len(call.prompt_ids) // 2 :])
    if added is None:
        assert may_start_afresh(family, call, reply)
        return
    # From the token that ends the reply, the prompt is the template's own, and that has the whole next turn.
    closed = [*call.output_ids[-1:], *added] if call.finish_reason == "stop" else added
    assert closed[0] in chat.stop_ids and "42" in chat.decode(added)
    if family == "gemma4" and "tool_calls" in reply.message:  # It would move the prose behind the result.
        afresh = chat.render([*HELLO, {**reply.message, "content": ""}, following], TOOLS)
    assert afresh[-len(closed) + 1 :] == closed[1:] and afresh[-len(closed)] in chat.stop_ids


@pytest.mark.parametrize("family", ["qwen3", "qwen3_coder", "llama3_1", *FAMILIES[7:]])
def test_a_long_stutter_is_read_in_no_more_than_linear_time(family):
    """A model that degenerates repeats one piece. Quadratic time would be hours at this length."""
    chat, call = chat_format(family), CALLS[family]
    middle = max(call.rfind('"a"'), call.rfind(">a<"), call.rfind("\na\n")) + 1
    own = [piece for piece in OPENINGS if piece in call]
    for piece in [*own, " ", "\n", "[", "{", "<parameter=", "<function="]:
        for start in ("", call[: call.rfind("save")], call[:middle]):
            for end in ("", call[middle:]):
                text = start + piece * 100_000 + end
                thought, answer = chat.reasoning.split(text, "") if chat.reasoning else (None, text)
                prose, calls = chat._form.split(answer, TOOLS, begins_with_reasoning=False)
                assert prose or calls or thought is not None or family == "gptoss"
