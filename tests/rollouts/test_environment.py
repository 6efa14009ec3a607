import re

import pytest

from rollouts.environment import EnvironmentSpec
from rollouts.errors import CoppiceError, InvalidInput
from rollouts.prompts.tasks import Tasks
from rollouts.schema import parse
from tests.support.scripted import python_reward

USER = {"role": "user", "content": "hi"}


def check(**spec):
    parse(EnvironmentSpec, {"prompt": {"user": "{{ text }}"}, **spec}).check_columns(
        ["text", "label"], "mail"
    )


@pytest.mark.parametrize(
    ("spec", "field", "message"),
    [
        ({"prompt": {"user": "{{ Txet }}"}}, "prompt.user", "no column 'Txet'. Did you mean 'text'?"),
        ({"prompt": {"user": "{{ text"}}, "prompt.user", "not valid: line 1"),
        ({"prompt": {"user": "{{ text | uper }}"}}, "prompt.user", "no filter named 'uper'"),
        (
            {"rewards": [{"kind": "json_schema", "json_schema": {"pattern": "a{99999999999999999999}"}}]},
            "rewards.0.json_schema",
            "no valid",
        ),
        (
            {"provider": {"kind": "command", "command": ["a"], "timeout": 1800}},
            "rollout_timeout",
            "above the 1800 s",
        ),
        ({"prompt": None}, "prompt.user", "no 'messages' or 'prompt' column"),
        ({"rewards": [python_reward("x = 1\ndef reward(:")]}, "rewards.0.code", "does not compile: line 2"),
        ({"rewards": [python_reward("x = 1")]}, "rewards.0", "no function named 'reward'"),
        (
            {"rewards": [python_reward("def f(completon): ...")]},
            "rewards.0.code",
            "Did you mean 'completion'?",
        ),
        (
            {"rewards": [python_reward("def f(task): return task['topic']")]},
            "rewards.0.code",
            "no column 'topic'",
        ),
        ({"rewards": [python_reward("def f(completions, gold): ...")]}, "rewards.0.code", "no column 'gold'"),
        ({"rewards": [{"kind": "exact_match"}]}, "rewards.0.column", "no column 'answer'"),
        ({"rewards": [{"kind": "regex", "pattern": "("}]}, "rewards.0.pattern", "does not compile"),
        ({"rewards": [{"kind": "think_format"}] * 2}, "rewards.1.name", "Two rewards"),
        ({"rewards": [{"kind": "think_format", "wieght": 1}]}, "rewards.0.wieght", "Did you mean 'weight'?"),
        (
            {"rewards": [{"kind": "json_schema", "json_schema": {"type": 1}}]},
            "rewards.0.json_schema",
            "no valid",
        ),
        ({"provider": {"kind": "agent"}}, "provider.kind", "Unknown value 'agent'"),
        (
            {"provider": {"kind": "tools", "code": "class A:\n def f(s): ...\ndef g(): ..."}},
            "provider",
            "Set class_name",
        ),
        ({"hidden_columns": ["secret"]}, "hidden_columns", "no column 'secret'"),
    ],
)
def test_a_mistake_is_named(spec, field, message):
    with pytest.raises(InvalidInput) as caught:
        check(**spec)
    assert message in caught.value.problems[field]


def test_optional_columns_and_local_names_are_not_mistakes():
    template = "{% set n = 2 %}{% for i in range(n) %}{{ loop.index }}{{ row['text'] }}{% endfor %}"
    code = "def reward(task, bonus=0):\n    return task['extra'] if 'extra' in task else bonus"
    spec = parse(EnvironmentSpec, {"prompt": {"user": template}, "rewards": [python_reward(code)]})
    spec.check_columns(["text"], "mail")
    assert Tasks("mail", [{"text": "x"}], spec)[0].messages[0]["content"] == "1x2x"


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "hi"},
        {"prompt": [USER]},
        {"messages": [USER, {"role": "assistant", "content": "The answer."}]},
        {"messages": [{"role": "user", "content": [{"type": "text", "text": "hi"}]}]},
        {"messages": [USER]},
        {"messages": '[{"role":"user","content":"hi"}]'},
    ],
)
def test_without_a_template_a_column_is_the_prompt(row):
    assert Tasks("mail", [row], EnvironmentSpec())[0].messages == [USER]


def test_a_rows_text_is_never_run_as_a_template():
    spec = parse(EnvironmentSpec, {"prompt": {"user": "{{ text }}"}})
    assert Tasks("mail", [{"text": "{{ 1 + 1 }} <b>"}], spec)[0].messages[0]["content"] == "{{ 1 + 1 }} <b>"


@pytest.mark.parametrize(
    ("template", "cause"), [("{{ text }}", "'text' is undefined"), ("{{ row.__class__ }}", "unsafe")]
)
def test_a_row_that_cannot_be_rendered_is_named(template, cause):
    tasks = Tasks("mail", [{}], parse(EnvironmentSpec, {"prompt": {"user": template}}))
    with pytest.raises(CoppiceError, match=f"Task 0 of dataset 'mail'.*{re.escape(cause)}"):
        tasks.check()


def test_each_epoch_holds_each_task_once_in_a_new_order():
    tasks = Tasks("mail", [{}] * 20, EnvironmentSpec())
    order = [tasks.index_of(draw, seed=1, shuffle=True) for draw in range(40)]
    assert sorted(order[:20]) == sorted(order[20:]) == list(range(20)) and order[:20] != order[20:]
    assert [tasks.index_of(draw, seed=1, shuffle=False) for draw in (0, 19, 20)] == [0, 19, 0]


def test_absent_and_null_cells_are_empty():
    template = "{{ text }}{% if hint %} ({{ hint }}){% endif %}{{ extra | default('!') }}"
    spec = parse(EnvironmentSpec, {"prompt": {"user": template}})
    spec.check_columns(["text", "hint"], "mail")
    tasks = Tasks("mail", [{"text": None}, {"text": "a", "hint": "b"}], spec)
    assert [tasks[index].messages[0]["content"] for index in (0, 1)] == ["!", "a (b)!"]
