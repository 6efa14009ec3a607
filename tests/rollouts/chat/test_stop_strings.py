"""A reply ends at a stop string, just its tokens train, and the next prompt says what the agent sent."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollouts import Outcome, Policy
from rollouts.chat.format import ChatFormat
from rollouts.chat.stop_strings import StopStrings
from rollouts.errors import InvalidInput
from rollouts.policy import recorded_rollout
from tests.rollouts.chat.test_templates import HELLO, RESULT, TOOLS, policy_for
from tests.support.chat_templates import CALLS, HERMES, templated
from tests.support.scripted import TOKENIZER, scripted_sampler

CHAT = ChatFormat(TOKENIZER)
PIECES = st.sampled_from(["red", "green", "r", "e", "d", " ", "\n", "é", "語", "."])


def calls_of(policy):
    return recorded_rollout(policy, Outcome([])).calls


@settings(max_examples=60)
@given(pieces=st.lists(PIECES, min_size=1, max_size=12), data=st.data())
async def test_the_call_ends_with_the_token_that_completes_the_first_stop_string(pieces, data):
    text, ids = "".join(pieces), [token for piece in pieces for token in TOKENIZER.encode(piece)]
    spans = st.tuples(st.integers(0, len(text) - 1), st.integers(1, 6))
    stop = [text[start : start + size] for start, size in data.draw(st.lists(spans, min_size=1, max_size=3))]
    prefixes = [ids[:count] for count in range(1, len(ids) + 1)]
    expected = next(each for each in prefixes if any(string in TOKENIZER.decode(each) for string in stop))
    sampled = TOKENIZER.decode(expected)
    assert next(filter(StopStrings(stop, CHAT, []).reached, prefixes)) == expected

    policy = Policy(scripted_sampler([ids, "done"]), seed=0)
    reply = await policy.chat(HELLO, stop=stop)
    assert reply.text == text[: min(sampled.index(each) for each in stop if each in sampled)]
    await policy.chat(messages := [*HELLO, reply.message, *HELLO])
    first, second = calls_of(policy)
    assert (first.output_ids, first.finish_reason, first.trained) == (expected, "stop", True)
    assert len(first.logprobs) == len(first.versions) == len(expected)
    assert TOKENIZER.decode(second.prompt_ids) == TOKENIZER.decode(CHAT.render(messages, []))


@pytest.mark.parametrize(
    ("sent", "shown", "parent"),
    [("red", " red ", None), ("red END", " red END", 0), ("red END\nRan it.", " red END\nRan it.", 0)],
)
async def test_the_sampled_ids_stay_and_the_trace_goes_on_if_the_stop_string_is_put_back(sent, shown, parent):
    by_letter = [token for letter in " red END no" for token in TOKENIZER.encode(letter)]
    policy = Policy(scripted_sampler([by_letter, "blue", "green"]), seed=0)
    await policy.chat(HELLO, stop="END")
    reply = await policy.chat(messages := [*HELLO, {"role": "assistant", "content": sent}, *HELLO])
    await policy.chat([*messages, reply.message, *HELLO])
    first, second, third = calls_of(policy)
    added = second.prompt_ids[len(first.prompt_ids) :]
    assert added[:5] == by_letter[:5] and TOKENIZER.decode(added).startswith(f"{shown}<|im_end|>\n")
    assert (second.parent, third.parent) == (parent, 1)


@pytest.mark.parametrize("template", CALLS)
async def test_under_every_template_the_next_prompt_is_the_one_that_it_renders(template):
    chat = ChatFormat(templated(template))
    thought = "hm\n</think>\n\n" if CALLS[template].startswith("hm") else ""
    policy = policy_for(template, [f"{thought}red END no", "done"])
    reply = await policy.chat(HELLO, stop="END")
    await policy.chat(messages := [*HELLO, reply.message, *HELLO])
    assert reply.message["content"].endswith("red ")
    assert chat.decode(calls_of(policy)[1].prompt_ids) == chat.decode(chat.render(messages, []))


@pytest.mark.parametrize("stop", ["END", "\n"])
async def test_reasoning_may_hold_a_stop_string(stop):
    policy = policy_for("qwen3", [f"<think>\nSay END.\n</think>\n\nred{stop}no"])
    reply = await policy.chat(HELLO, stop=stop)
    assert reply.message == {"role": "assistant", "content": "red", "reasoning_content": "Say END."}


async def test_a_tool_call_before_the_stop_string_is_made():
    policy = policy_for("qwen2_5", [f"{HERMES}\nObservation: 7", "done"])
    reply = await policy.chat(HELLO, TOOLS, stop="Observation:")
    await policy.chat([*HELLO, reply.message, RESULT], TOOLS)
    prompt = templated("qwen2_5").decode(calls_of(policy)[1].prompt_ids)
    assert reply.tool_calls[0].name == "save" and "Observation" not in prompt and "42" in prompt


@pytest.mark.parametrize(("stop", "text", "reason"), [("c", "ab", "stop"), ("cd", "abc", "length")])
async def test_at_the_token_limit_only_a_whole_stop_string_counts(stop, text, reason):
    ids = [token for letter in "abcd" for token in TOKENIZER.encode(letter)]
    reply = await Policy(scripted_sampler([ids], max_tokens=3), seed=0).chat(HELLO, stop=stop)
    assert (reply.text, reply.finish_reason) == (text, reason)


async def test_an_empty_stop_string_or_the_end_of_turn_changes_nothing_and_a_number_is_refused():
    policy = Policy(scripted_sampler(["red", "blue"]), seed=0)
    reply = await policy.chat(HELLO, stop=["", "<|im_end|>"])
    await policy.chat([*HELLO, reply.message, *HELLO])
    assert reply.text == "red" and calls_of(policy)[1].parent == 0
    with pytest.raises(InvalidInput, match="stop"):
        await policy.chat(HELLO, stop=[1])
