"""A demonstration is what the model would have sampled, under each family's real template."""

import pytest

from rollouts import Policy
from rollouts.chat.format import ChatFormat
from rollouts.chat.template import TemplateRefusal
from rollouts.chat.written_reply import reply_ids
from tests.rollouts.chat.test_templates import HELLO, TOOLS
from tests.support.chat_templates import CALLS, templated
from tests.support.scripted import TOKENIZER, scripted_sampler

SAVE = {"type": "function", "function": {"name": "save", "arguments": {"text": "a"}}}
ASKED = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "hello"}]


def tokenizer_of(template):
    return TOKENIZER if template == "smollm2" else templated(template)


@pytest.mark.parametrize("template", [*CALLS, "deepseek_r1_distill"])
@pytest.mark.parametrize("reasoning", [{}, {"reasoning_content": "hm"}], ids=["plain", "reasoned"])
async def test_a_policy_that_samples_the_ids_gives_the_demonstrated_reply(template, reasoning):
    tokenizer, messages = tokenizer_of(template), list(ASKED)
    chat = ChatFormat(tokenizer)
    for said in ({"content": "", "tool_calls": [SAVE]}, {"content": "It is red."}):
        ids = reply_ids(chat, messages, {"role": "assistant", **said, **reasoning}, TOOLS)
        assert [token in chat.stop_ids for token in ids] == [False] * (len(ids) - 1) + [True]
        reply = await Policy(scripted_sampler([ids], tokenizer), 0).chat(messages, TOOLS)
        assert reply.message["content"].rpartition("</think>")[2].strip() == said["content"]
        assert [(each.name, each.arguments) for each in reply.tool_calls] == [("save", {"text": "a"})] * (
            "tool_calls" in said
        )
        assert reply.message.get("reasoning_content", "") in ("", *reasoning.values())
        messages += [reply.message, {"role": "tool", "name": "save", "content": "saved"}]


@pytest.mark.parametrize(
    ("template", "content", "text"),
    [
        ("qwen2_5", "red", "red<|im_end|>"),
        ("gemma3", "red", "red<end_of_turn>"),
        ("qwen3", "<think>hm</think>red", "<think>\nhm\n</think>\n\nred<|im_end|>"),
        ("qwen3_5_think", "<think>hm</think>red", "hm\n</think>\n\nred<|im_end|>"),
        ("qwen3_5_nothink", "red", "red<|im_end|>"),
        ("deepseek_r1_distill", "<think>hm</think>red", "hm\n</think>\n\nred<｜end▁of▁sentence｜>"),
        ("gptoss", "red", "<|channel|>final<|message|>red<|return|>"),
        ("glm4moe", "red", "\n<think></think>\nred<|user|>"),
    ],
)
def test_the_tokens_are_the_turn_with_its_end_and_nothing_more(template, content, text):
    chat = ChatFormat(templated(template))
    assert chat.decode(reply_ids(chat, HELLO, {"role": "assistant", "content": content}, [])) == text


def test_a_reply_that_an_end_of_turn_token_would_cut_short_is_refused():
    with pytest.raises(TemplateRefusal, match="end-of-turn"):
        reply_ids(ChatFormat(TOKENIZER), HELLO, {"role": "assistant", "content": "a<|im_end|>b"}, [])
