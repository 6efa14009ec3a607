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
from tests.rollouts.chat.test_templates import CALLS, HELLO, RESULT, TOOLS, xml
from tests.support.chat_templates import templated

pytestmark = [pytest.mark.full, deadline]

FAMILIES = ["smollm2", "qwen3", "qwen3_thinking_2507", "qwen3_coder", "qwen3_5_think", "llama3_1"]
TAGS = ["tool_call", "think", "function", "parameter"]
OPENINGS = [
    "<tool_call>",
    "<think>",
    "<function=save>",
    "<parameter=count>",
    "<parameter=tags>",
    "<|python_tag|>",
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
TYPED = xml(text="a", force="true", count="3", tags='["x", {"y": 1.5}]')


@functools.cache
def chat_format(family):
    return ChatFormat(templated(family))


def sampled(family, text):
    ids = templated(family).encode(text, add_special_tokens=False)
    return Call([], ids, [0.0] * len(ids), [0] * len(ids), finish_reason="length")


@pytest.mark.parametrize("family", FAMILIES)
@examples(300)
@given(data=st.data())
def test_any_reply_is_read_and_can_be_continued(family, data):
    pieces, chat = st.sampled_from(PIECES), chat_format(family)
    originals = st.sampled_from([CALLS[family], CALLS[family] * 2, f"hm</think>{TYPED}"])
    text = data.draw(mutated(originals, pieces) | st.lists(pieces, max_size=12).map("".join))
    reply = chat.parse(call := sampled(family, text), TOOLS)
    assert reply.text == text
    json.dumps(reply.message, allow_nan=False)
    assert all(isinstance(each.arguments, dict) and isinstance(each.name, str) for each in reply.tool_calls)
    conversation = [*HELLO, reply.message, RESULT if reply.tool_calls else HELLO[0]]
    afresh = chat.render(conversation, TOOLS)
    assert "42" in chat.decode(afresh) or not reply.tool_calls
    if following := chat.ids_after(call, 1, conversation, TOOLS):
        assert following[0] in chat.stop_ids and afresh[-len(following) :] == following
    else:  # Only a template that drops or respaces reasoning has cause to start afresh.
        assert "think>" in text or "reasoning_content" in reply.message or family.endswith("_think")


@pytest.mark.parametrize("family", ["qwen3", "qwen3_coder", "llama3_1"])
def test_a_long_stutter_is_read_in_no_more_than_linear_time(family):
    """A model that degenerates repeats one piece. Quadratic time would be hours at this length."""
    form = chat_format(family)._form
    for piece in [*OPENINGS, " ", "\n", "[", "<parameter=", "<function="]:
        for start in ("", "<tool_call>", "<tool_call><function=save><parameter=text>"):
            for end in ("", "</parameter></function></tool_call>"):
                prose, calls = form.split(start + piece * 100_000 + end, TOOLS, begins_with_reasoning=True)
                assert prose or calls
