"""The built-in rewards on answers as models and datasets really write them."""

from copy import copy

import pytest

from rollouts import CoppiceError
from rollouts.environment import EnvironmentSpec
from rollouts.rewards.assignments import assignment_of
from rollouts.rewards.builtin import exact_match, math
from rollouts.rewards.made_up import made_up_rollout
from rollouts.rewards.scorer import open_scorer
from tests.support.chat_templates import templated
from tests.support.math_answers import EXPRESSIONS, WRAPPINGS
from tests.support.scripted import play, python_reward, scripted_sampler


def scored(reply, answer):
    return math(reply, [], {"answer": answer}, "answer")


async def rewards_under(template, replies, *components, **row):
    sampler = scripted_sampler(replies, templated(template))
    return [each.reward for each in await play(replies, sampler=sampler, rewards=list(components), row=row)]


@pytest.mark.parametrize(("answer", "other", "wrong"), EXPRESSIONS)
def test_math_is_right_in_every_wrapping(answer, other, wrong):
    found = {
        name: [scored(form.format(each), answer) for each in (answer, other, wrong)]
        for name, form in WRAPPINGS.items()
    }
    assert found == {name: [1, 1, 0] for name in WRAPPINGS}


@pytest.mark.parametrize(
    ("answer", "reply", "reward"),
    [
        (r"\$4.60", r"\boxed{4.60}", 1),
        ("$4.60", r"\boxed{\$4.6}", 1),
        (4.6, "She had $3 and now has $4.60.", 1),
        ("€1,200", "The answer is 1200 euros", 1),
        (1e-05, "0.00001", 1),
        ("$x + 1$", "<answer>1+x</answer>", 1),
        (["2", "3"], "3", 1),
        (7, "<answer>6</answer> No: <answer>7</answer>", 1),
        (7, "It is 7. <answer>8</answer>", 0),
        (7, "<answer></answer>", 0),
        (7, "#### Step 1\nWe find 3.\n#### Step 2\nSo \\boxed{7}", 1),
        (7, "<think>It must be 7", 0),
        (7, "[THINK]It must be 7", 0),
        (7, "<|channel|>analysis<|message|>It must be 7", 0),
        (7, "Let me see. <think>It must be 7", 0),
        (7, "<reasoning>It must be 7", 0),
        (7, "<reasoning>It may be 6</reasoning> 7", 1),
        (7, "<answer>7", 1),
        (7, r"<solution>Add 3 and 4.</solution> \boxed{7}", 1),
        (7, "<solution>7</solution>", 1),
        (42, "#### 42\n\nI hope that helps with all 3 parts", 1),
        (2, r"So we get 2\sqrt{3}", 0),
        (r"2\sqrt{3}", r"So we get 2\sqrt{3}.", 1),
        (r"2\sqrt{3}", "Work it out.\n2\\sqrt{3}", 1),
        (12, r"So she has 3 \times 4 = 12", 1),
        ("Evelyn", r"\boxed{Evelyn}", 1),
        ("yes", r"\boxed{no}", 0),
        ("2abc", r"\boxed{2abc}", 1),
        ("2abc", r"\boxed{2}", 0),
        ("5 widgets", r"\boxed{5}", 1),
        ("She has 5 in all", r"\boxed{5}", 1),
        ("3 xy", "So $3 xy$", 1),
        (5, "Answer: 5 cm²", 1),
        (10, "The answer is 10!", 1),
        (10, "The answer is 10 (5 + 5)", 1),
        (12, "A: 12", 1),
        (1e-07, r"\boxed{2e-7}", 0),
        (r"\frac{1}{3}", "0.333333", 1),
        ("", "7", None),
    ],
)
def test_math_on_awkward_answers(answer, reply, reward):
    assert scored(reply, answer) == reward


@pytest.mark.parametrize(
    ("reply", "reward"), [("1,000", 1), ("+1000.0", 1), ("1e3", 1), ("10,00", 0), ("e3", 0), ("", 0)]
)
def test_a_number_matches_in_any_spelling(reply, reward):
    assert exact_match(reply, [], {"answer": 1000}, "answer", False) == reward


async def test_a_check_that_runs_out_of_time_is_no_zero():
    [rollout] = await play(
        [r"\boxed{9^{9^{9^{9}}} + 1}"], rewards=[{"kind": "math", "timeout": 6}], row={"answer": 7}
    )
    assert rollout.reward is None and "deadline of 6 s" in rollout.error


async def test_reasoning_that_the_template_opened_needs_no_setting():
    replies = ["hm\n</think>\n\n7", "It must be 7", "7"]
    for kind in ("think_format", "math", "exact_match"):
        assert await rewards_under("qwen3_thinking_2507", replies, {"kind": kind}, answer="7") == [1, 0, 0]
    assert await rewards_under("qwen3", ["7"], {"kind": "exact_match"}, answer="7") == [1]


async def test_nor_does_it_under_a_template_that_keeps_reasoning_in_the_content():
    tokenizer = copy(templated("qwen2_5"))
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role }}: {{ m.content }}<|im_end|>{% endfor %}"
        "{% if add_generation_prompt %}assistant: <think>{% endif %}"
    )
    replies = ["hm</think>7", "It must be 7", "7"]
    for kind in ("think_format", "math"):
        sampler = scripted_sampler(replies, tokenizer)
        played = await play(replies, sampler=sampler, rewards=[{"kind": kind}], row={"answer": "7"})
        assert [each.reward for each in played] == [1, 0, 0]


async def test_a_trl_reward_sees_think_tags_in_a_run_as_on_the_bench():
    reward = python_reward(
        "def f(completions, **_): return [each[0]['content'].count('think>') for each in completions]"
    )
    reply = "<think>\nhm\n</think>\n\n7"
    spec = EnvironmentSpec(prompt={"user": "hello"}, rewards=[reward])
    typed = made_up_rollout(assignment := assignment_of(spec, {}), reply)
    async with open_scorer(spec.rewards, {}) as scorer:
        await scorer.score(assignment, [typed])
    assert await rewards_under("qwen3", [reply], reward) == [typed.reward] == [2]


@pytest.mark.parametrize("kind", ["math", "exact_match"])
@pytest.mark.parametrize("held", [{"ground_truth": "7"}, '{"ground_truth": "7"}'])
async def test_an_answer_is_read_from_a_nested_value(kind, held):
    component = {"kind": kind, "column": "reward_model.ground_truth"}
    assert await rewards_under("qwen2_5", ["7", "8"], component, reward_model=held) == [1, 0]


async def test_a_wrong_way_into_a_nested_value_is_named():
    row = {"reward_model": {"ground_truth": "7"}}
    with pytest.raises(CoppiceError, match=r"Did you mean 'reward_model\.ground_truth'"):
        EnvironmentSpec(rewards=[{"kind": "math"}]).check_columns(["prompt", *row], "verl")
    with pytest.raises(CoppiceError, match=r"No row .* has a value at 'reward_model\.truth'"):
        await play(["7"], rewards=[{"kind": "math", "column": "reward_model.truth"}], row=row)
    [rollout] = await play(["7"], rewards=[{"kind": "math", "column": "reward_model"}], row=row)
    assert rollout.reward is None and "Name one of reward_model.ground_truth" in rollout.error


async def test_comparing_with_a_whole_object_is_warned_of():
    notices, reward = [], {"kind": "exact_match", "column": "reward_model"}
    await play(["7"], row={"reward_model": {"ground_truth": "7"}}, rewards=[reward], notices=notices)
    assert "'reward_model.ground_truth'" in notices[0]
