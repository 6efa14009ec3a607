"""The model sees what the row says, or the row is refused."""

import asyncio
import functools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollouts import CoppiceError, Outcome, Policy
from rollouts.chat.format import ChatFormat
from rollouts.chat.template import TemplateRefusal
from rollouts.environment import EnvironmentSpec
from rollouts.policy import recorded_rollout
from rollouts.prompts.tasks import Tasks
from tests.support.chat_templates import templated
from tests.support.families import FAMILIES
from tests.support.scripted import scripted_sampler

TEMPLATES = sorted({"smollm2", *(family.template for family in FAMILIES.values())})
chat_of = functools.cache(lambda template: ChatFormat(templated(template)))


def shown(template, *rows):
    tasks, chat = Tasks("rows", rows, EnvironmentSpec()), chat_of(template)
    tasks.check()
    tasks.check_against(chat)
    return chat.decode(chat.render(tasks[0].messages, []))


@pytest.mark.parametrize("template", TEMPLATES)
@settings(max_examples=40)
@given(
    st.lists(
        st.sampled_from(["system", "user", "assistant", "developer", "tool", "User", "human", "critic"]),
        max_size=4,
    )
)
def test_no_message_is_lost_without_an_error(template, roles):
    messages = [{"role": role, "content": f"Text{place}."} for place, role in enumerate([*roles, "User"])]
    try:
        prompt = shown(template, {"messages": messages})
    except CoppiceError as error:
        assert "Task 0 of dataset 'rows'" in str(error)
        assert set(roles) - {"user", "User", "human"} and roles != ["system"]
    else:
        assert [prompt.count(each["content"]) for each in messages] == [1] * len(messages)


def test_a_dropped_message_is_named_with_its_row():
    rows = [{"messages": [{"role": role, "content": "Why?"}]} for role in ("user", "customer", "user")]
    with pytest.raises(CoppiceError, match=r"Task 1 .* drops message 1, whose role is 'customer'"):
        shown("qwen2_5", *rows)


@pytest.mark.parametrize("template", TEMPLATES)
def test_a_template_is_never_applied_twice(template):
    once = shown(template, {"prompt": "What does <|im_end|> mean?"})
    with pytest.raises(CoppiceError, match=r"Task 1 .* applied twice"):
        shown(template, {"prompt": "Why?"}, {"prompt": once}, {"prompt": "How?"})


def test_sharegpts_layout_loads_as_it_is():
    turns = [("system", "Be brief."), ("human", "Why?"), ("gpt", "So."), ("human", "How?"), ("gpt", "Thus.")]
    usual = [
        {"role": role, "content": text}
        for role, (_, text) in zip(["system", "user", "assistant", "user"], turns, strict=False)
    ]
    EnvironmentSpec().check_columns(["conversations"], "rows")
    assert shown(
        "qwen2_5", {"conversations": [{"from": role, "value": text} for role, text in turns]}
    ) == shown("qwen2_5", {"messages": usual})


def test_a_misspelt_key_of_the_row_is_refused_unless_it_is_optional():
    def check(template):
        EnvironmentSpec(prompt={"user": template}).check_columns(["Customer message"], "rows")

    with pytest.raises(CoppiceError, match="Did you mean 'Customer message'"):
        check('{{ row["Custmer message"] }}')
    check(
        '{{ row["Customer message"] }}{{ row["note"] | default("") }}{% if "a b" in row %}{{ row["a b"] }}{% endif %}'
    )
    check(
        '{% if row.get("a b") %}{{ row["a b"] }}{% endif %}{{ row.keys() | list }}{{ row.note | default("") }}'
    )
    with pytest.raises(CoppiceError, match="no column 'mesage'"):
        check("{{ row.mesage }}")


@pytest.mark.parametrize("template", ["qwen2_5", "qwen3", "smollm2"])
def test_a_template_that_was_applied_without_its_prompt_for_a_reply_is_found(template):
    once = chat_of(template).template.apply([{"role": "user", "content": "Why?"}], [], prompts=False)
    with pytest.raises(CoppiceError, match="applied twice"):
        shown(template, {"prompt": once})
    assert shown(template, {"prompt": "Explain <|im_end|>"})


def test_a_role_of_the_datasets_own_keeps_its_spelling():
    messages = [{"role": "Narrator", "content": "Night."}, {"role": "User", "content": "Why?"}]
    assert "<|im_start|>Narrator\nNight.<|im_end|>\n<|im_start|>user" in shown(
        "smollm2", {"messages": messages}
    )


def test_sharegpts_system_column_and_calls_reach_the_model():
    call = '{"name": "add", "arguments": {"a": 1}}'
    turns = [("human", "Why?"), ("function_call", call), ("observation", "Two."), ("chatgpt", "Thus.")]
    row = {"system": "Be brief.", "conversations": [{"from": role, "value": text} for role, text in turns]}
    prompt = shown("qwen2_5", row)
    assert all(text in prompt for text in ("system\nBe brief.", f"<tool_call>\n{call}", "Two."))
    assert "Thus." not in prompt


@pytest.mark.parametrize("template", TEMPLATES)
@settings(max_examples=15)
@given(
    st.lists(st.sampled_from(["system", "user", "developer", "tool", "observation"]), min_size=1, max_size=3)
)
def test_nor_is_one_of_a_later_turn(template, roles):
    async def second_prompt():
        policy = Policy(scripted_sampler(["red", "done"], templated(template), max_tokens=64), seed=0)
        reply = await policy.chat(opening := [{"role": "user", "content": "hello"}])
        added = [{"role": role, "content": f"Text{at}."} for at, role in enumerate(roles)]
        await policy.chat([*opening, reply.message, *added])
        return templated(template).decode(recorded_rollout(policy, Outcome([])).calls[1].prompt_ids)

    try:
        prompt = asyncio.run(second_prompt())
    except TemplateRefusal:
        assert roles != ["user"]
    else:
        assert [prompt.count(f"Text{at}.") for at in range(len(roles))] == [1] * len(roles)
