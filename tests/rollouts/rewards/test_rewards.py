import pytest

from tests.support.scripted import play, python_reward


async def rewards_of(replies, *components, row=None, **spec):
    return [rollout.reward for rollout in await play(replies, rewards=list(components), row=row, **spec)]


async def test_a_function_gets_what_it_names():
    code = """
async def reward(completion, task, messages, rollout, label):
    assert messages == [{"role": "user", "content": "hello"}, {"role": "assistant", "content": completion}]
    assert (rollout.stop_reason, rollout.turns, task) == ("stop", 1, {"label": label})
    return completion == label
"""
    assert await rewards_of(["red", "blue"], python_reward(code), row={"label": "red"}) == [1, 0]


async def test_components_are_weighed_and_none_is_left_out():
    components = [
        python_reward(
            "def reward(completion): return {'a': 1, 'b': 2}.get(completion)", name="one", weight=2
        ),
        python_reward("def reward(completion): return {'a': 1}.get(completion)", name="two", weight=-0.5),
        python_reward("def reward(): return 100", name="watched", weight=0),
    ]
    rollouts = await play(["a", "b", "c"], rewards=components)
    assert [rollout.reward for rollout in rollouts] == [1.5, 4, None]
    assert [rollout.scores["watched"].value for rollout in rollouts] == [100] * 3


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("while True: pass", "killed at its deadline of 1 s"),
        ("raise KeyError('lost')", "KeyError: 'lost'\n  line 4, in reward: raise KeyError('lost')"),
        ("return float('nan')", "nan, which is not a usable reward"),
        ("return '1'", "not a number"),
        ("os._exit(1)", "process died"),
        ("raise SystemExit", "SystemExit"),
        ("bytearray(2**30)", "ran out of memory"),
    ],
)
async def test_a_fault_on_one_answer_leaves_only_that_rollout_unscored(fault, cause):
    code = f"import os\ndef reward(completion):\n    if completion == 'bad':\n        {fault}\n    return 1"
    faulty = python_reward(code, name="faulty", timeout=1, memory_mb=512, concurrency=1)
    rollouts = await play(["ok", "bad", "ok"], rewards=[faulty, python_reward("def reward(): return 2")])
    assert [rollout.reward for rollout in rollouts] == [3, None, 3]
    assert cause in rollouts[1].scores["faulty"].error and "'faulty'" in rollouts[1].error


async def test_code_sees_none_of_the_services_secrets(monkeypatch):
    for name in ("DATABASE_URL", "HF_TOKEN", "COPPICE_SECRET_KEY"):
        monkeypatch.setenv(name, "hunter2")
    code = "import os\ndef reward():\n    print('noise')\n    return sum('hunter2' in v for v in os.environ.values())"
    assert await rewards_of(["a"], python_reward(code)) == [0]


async def test_a_trl_function_sees_the_group_and_can_log():
    code = """
def length_reward(prompts, completions, completion_ids, label, trainer_state, log_extra, log_metric, **kwargs):
    assert prompts[0] == [{"role": "user", "content": "hello"}] and label == ["x"] * 3
    assert (trainer_state.global_step, trainer_state.max_steps, len(completion_ids)) == (3, 9, 3)
    texts = [completion[0]["content"] for completion in completions]
    log_extra("shouted", [text.upper() for text in texts])
    log_metric("longest", max(map(len, texts)))
    return [None if text == "b" else len(text) for text in texts]
"""
    rollouts = await play(["a", "b", "ccc"], rewards=[python_reward(code)], row={"label": "x"})
    assert [rollout.reward for rollout in rollouts] == [1, None, 3]
    score = rollouts[2].scores["python"]
    assert (score.notes, score.metrics) == ({"shouted": "CCC"}, {"longest": 3})


async def test_a_trl_function_gets_strings_for_a_plain_prompt_and_fails_alone():
    code = "def f(prompts, completions, **_): return [len(prompts[0]) / int(each) for each in completions]"
    assert await rewards_of(["1", "0", "2"], python_reward(code), row={"prompt": "four"}, prompt=None) == [
        4,
        None,
        2,
    ]


@pytest.mark.parametrize(
    ("component", "answer", "expected"),
    [
        ({"kind": "exact_match"}, "Red", {" Red\n": 1, "red": 0, "<think>hm</think> Red": 1}),
        ({"kind": "exact_match", "ignore_case": True}, ["Red", 7], {"RED": 1, "7": 1, "blue": 0}),
        ({"kind": "exact_match"}, None, {"null": None}),
        ({"kind": "regex", "pattern": r"\d+"}, None, {"a 12": 1, "a": 0}),
        (
            {"kind": "regex", "pattern": r"= (\d+)", "column": "answer"},
            7,
            {"= 3 = 7": 1, "= 7 = 3": 0, "7": 0},
        ),
        (
            {"kind": "math"},
            "2 + 1000 is\n#### 1,002",
            {"It is 1002.": 1, "x = 1,002": 1, "It is 2.": 0, "": 0},
        ),
        ({"kind": "math"}, r"2\sqrt{3}", {r"\boxed{\sqrt{12}}": 1, r"\boxed{2}": 0}),
        (
            {"kind": "think_format"},
            None,
            {
                "<think>a</think>b": 1,
                "<think>a": 0,
                "<think>a</think> ": 0,
                "<think><think></think>b": 0,
                "b": 0,
            },
        ),
        ({"kind": "think_format", "opened_by_template": True}, None, {"a</think>b": 1, "b": 0}),
        (
            {"kind": "json_schema", "json_schema": {"type": "object", "required": ["a"]}},
            None,
            {'{"a": 1}': 1, 'So:\n```json\n{"a": 1}\n```': 1, "{}": 0, '{"a": NaN}': 0, "{": 0},
        ),
        # Each reply ends with a stop token.
        (
            {"kind": "length_penalty", "free_tokens": 2, "max_tokens": 6},
            None,
            {"x": 0, "xxx": -0.5, "x" * 9: -1},
        ),
    ],
)
async def test_built_in_rewards(component, answer, expected):
    assert await rewards_of(list(expected), component, row={"answer": answer}) == list(expected.values())


async def test_a_pattern_that_backtracks_for_ever_is_killed():
    component = {"kind": "regex", "pattern": "^(x+)+$", "timeout": 0.5}
    assert await rewards_of(["x" * 60 + "!", "xx"], component) == [None, 1]


async def test_calls_that_write_the_same_file_never_meet():
    code = """
import pathlib, time
pathlib.Path("loaded").write_text("10")
def reward(completion):
    pathlib.Path("solution").write_text(completion)
    time.sleep(0.1)
    return int(pathlib.Path("solution").read_text()) + int(pathlib.Path("loaded").read_text())
"""
    assert await rewards_of(["1", "2", "3"], python_reward(code)) == [11, 12, 13]


async def test_a_process_that_ran_out_of_memory_is_replaced():
    code = "kept = []\ndef reward():\n    kept.append(bytes(200 * 2**20))\n    return len(kept)"
    assert await rewards_of(["a"] * 4, python_reward(code, memory_mb=512, concurrency=1)) == [1, 2, None, 1]


async def test_a_trl_function_with_a_helper_still_compares_the_sound_siblings():
    code = """
def number(text): return int(text[0]["content"])
def relative(completions, **_): return [number(each) / max(map(number, completions)) for each in completions]
"""
    assert await rewards_of(["1", "2", "oops", "4"], python_reward(code)) == [0.25, 0.5, None, 1]


async def test_worked_turns_are_not_the_models_tool_calls():
    worked = [
        {"role": "user", "content": "a"},
        {"role": "assistant", "tool_calls": [{"name": "f", "arguments": {}}]},
    ]
    row = {"messages": [*worked, {"role": "user", "content": "b"}]}
    counting = python_reward("def reward(rollout): return len(rollout.tool_calls)")
    assert await rewards_of(["no call"], counting, row=row, prompt=None) == [0]


@pytest.mark.parametrize(("answer", "replies"), [(5.0, ["5", "5.00", "5.1"]), (True, ["True", "true", "1"])])
async def test_numbers_and_booleans_match_by_value(answer, replies):
    assert await rewards_of(replies, {"kind": "exact_match"}, row={"answer": answer}) == [1, 1, 0]
