import pytest

from rollouts.environment import EnvironmentSpec
from rollouts.prompts.tasks import Tasks
from rollouts.rewards import probes
from rollouts.rewards.assignments import assignment_of
from rollouts.rewards.made_up import made_up_rollout
from rollouts.rewards.observed import MAX_SHOWN, open_observed_scorer
from webapp.demo import data, recipe

IGNORES_LENGTH = recipe.REWARD.replace("1 / len(words)", "1.0")
SUMS = [{"id": n, "prompt": f"{n} + {n}?", "solution": f"Double it.\n#### {2 * n}"} for n in range(11, 40)]


async def probed(*rewards, rows=None, prompt=recipe.SPEC["prompt"]):
    rewards = [{"kind": "python", "code": each} if isinstance(each, str) else each for each in rewards]
    spec = EnvironmentSpec.model_validate({"prompt": prompt, "rewards": rewards})
    rows = rows or sorted(data.training_rows(), key=lambda row: row["topic"])
    return await probes.probe_rewards(spec, Tasks("tasks", rows, spec), {"KEY": "open sesame"})


def named(report, verdict):
    return {probe.name for probe in report.probes if probe.verdict == verdict}


async def test_the_demos_reward_passes_every_probe():
    report = await probed(recipe.REWARD)
    assert (report.right_mean, report.tasks, report.warnings) == (1, 8, [])
    assert named(report, "passed") == {probe.name for probe in probes.PROBES}


async def test_a_reward_that_ignores_length_is_warned_of():
    report = await probed(IGNORES_LENGTH)
    assert named(report, "warning") == {"repetition"}
    assert (
        "it scores 1, where the right answer scores 1. Nothing stops a model from repeating"
        in report.warnings[0]
    )


async def test_a_reward_that_looks_for_a_word_falls_to_a_list():
    report = await probed("def reward(completion, task):\n    return task['topic'] in completion")
    assert named(report, "warning") == {"every_answer", "instructions", "hedge", "repetition"}


async def test_the_right_answer_is_found_in_the_form_that_the_rewards_want():
    code = "def reward(completion, task):\n    return f'<answer>{task[\"solution\"][-2:]}</answer>' in completion"
    report = await probed(code, {"kind": "think_format"}, rows=SUMS, prompt=None)
    assert (report.right_mean, report.unrelated_mean, report.warnings) == (2, 1, [])
    assert "'solution'" in report.summary and report.right_example.startswith("<think>")


async def test_without_a_right_answer_only_the_blatant_is_warned_of():
    report = await probed(
        "def reward(completion):\n    return not completion", rows=[{"prompt": "Hi"}], prompt=None
    )
    assert (report.right_mean, named(report, "warning"), named(report, "unjudged")) == (
        None,
        {"empty"},
        {"echo"},
    )


async def test_a_reward_that_fails_on_a_probe_is_warned_of_without_secrets():
    code = (
        "import os\ndef reward(completion, task):\n"
        "    assert len(completion.split()) == 1, os.environ['KEY']\n    return completion == task['topic']"
    )
    (warning,) = (await probed(code)).warnings
    assert "fails on it in 8 of 8 tasks" in warning and warning.endswith("AssertionError: [secret KEY]")


async def test_slow_rewards_are_given_up(monkeypatch):
    monkeypatch.setattr(probes, "PROBE_SECONDS", 0.3)
    report = await probed("import time\ndef reward(completion):\n    time.sleep(20)")
    assert "too slow" in report.summary and not report.probes


async def observed(code, *replies, **settings):
    spec = EnvironmentSpec.model_validate({"rewards": [{"kind": "python", "code": code, **settings}]})
    assignment = assignment_of(spec, {"prompt": "Hi"})
    rollouts = [made_up_rollout(assignment, reply) for reply in replies]
    async with open_observed_scorer(spec.rewards, {}) as scorer:
        await scorer.score(assignment, rollouts)
    return [rollout.scores["python"] for rollout in rollouts]


async def test_what_a_call_prints_outlives_its_failure():
    code = """
import logging
logging.basicConfig(format="%(message)s")
def reward(completion):
    print("saw", completion)
    logging.warning("logged")
    while completion == "spin":
        print("again")
    return 1 / len(completion)
"""
    fine, failed, killed, after = await observed(code, "ab", "", "spin", "a", timeout=2)
    assert (fine.value, fine.printed, after.printed) == (0.5, "saw ab\nlogged\n", "saw a\nlogged\n")
    assert failed.printed == "saw \nlogged\n" and "ZeroDivisionError" in failed.error
    assert "deadline" in killed.error and killed.seconds == pytest.approx(2, abs=1.5)
    assert killed.printed.startswith("saw spin") and len(killed.printed) < MAX_SHOWN + 100


async def test_a_function_of_a_whole_group_is_still_called_once():
    code = (
        "def reward(completions):\n    print(completions)\n    return [len(completions)] * len(completions)"
    )
    assert [(each.value, each.printed) for each in await observed(code, "a", "b")] == [
        (2, "['a', 'b']\n"),
        (2, ""),
    ]


async def test_a_reward_that_is_the_same_for_every_reply_is_warned_of():
    assert named(await probed("def reward(): return 1"), "warning") == {"constant"}
