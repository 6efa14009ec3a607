import random

import pytest

from tests.support.metrics import noisy_step
from trainer.metrics.intervals import interval
from webapp.insights import answers, rules


def steps_of(count, seed=0, changes=lambda step, rng: {}):
    rng = random.Random(seed)
    return [noisy_step(step, rng, **changes(step, rng)) for step in range(1, count + 1)]


def window(steps, **settings):
    kept = steps[: rules.STRETCH] + steps[rules.STRETCH :][-3 * rules.STRETCH :]
    return rules.Window(kept, watched=["style"], **settings)


def kinds(steps, **settings):
    return [symptom.kind for symptom in rules.after_step(window(steps, **settings))]


def evaluation(step, passed, tasks=200):
    low, high = interval([1] * passed + [0] * (tasks - passed))
    return {"step": step, "reward_mean": passed / tasks, "reward_low": low, "reward_high": high}


def hacked(step, rng):
    if step <= 15:
        return {"skill": 0.3}
    return {"reward_mean": rng.gauss(0.9, 0.05), "components": {"style": rng.gauss(0.1, 0.1)}}


@pytest.mark.parametrize("seed", range(8))
def test_a_healthy_noisy_run_has_no_finding_at_any_step(seed):
    steps = steps_of(400, seed)
    assert [found for end in range(401) for found in kinds(steps[:end])] == []


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("flat_groups", lambda step, rng: {"flat_share": rng.choice([0.75, 1, 1])}),
        ("truncation", lambda step, rng: {"stop_reasons": {"length": 0.2, "context_full": 0.2}}),
        ("unscored", lambda step, rng: {"unscored": 10}),
        ("unscored", lambda step, rng: {"unscored": 32, "flat_share": 1, "reward_mean": None}),
        (
            "crashes",
            lambda step, rng: {"crashes": {"verifier: KeyError": 32, "agent: OSError": 2}, "flat_share": 1},
        ),
        ("entropy_collapse", lambda step, rng: {"entropy": 1.5 * 0.8**step}),
        ("logprob_gap", lambda step, rng: {"logprob_gap": 1.2}),
        ("watched_reward_falls", hacked),
    ],
)
def test_each_fault_is_named_and_no_other(kind, changes):
    assert kinds(steps_of(30, changes=changes)) == [kind]


def test_the_logprob_gap_allows_for_staleness_and_precision():
    def gap(size, staleness, steps=10, **settings):
        fixed = {"logprob_gap": size, "staleness_mean": staleness, "staleness_max": staleness}
        return kinds(steps_of(steps, changes=lambda *_: fixed), **settings)

    assert gap(0.03, 0, steps=1) == gap(0.8, 1) == ["logprob_gap"]
    assert gap(0.03, 0, rounding_gap=0.06) == gap(0.8, 2) == gap(0.8, 1, steps=2) == []


def test_one_wild_step_and_missing_metrics_are_no_finding():
    wild = {"logprob_gap": 9, "unscored": 32, "flat_share": 1, "entropy": 0, "stop_reasons": {"length": 1}}
    assert kinds(steps_of(30, changes=lambda step, rng: wild if step == 30 else {})) == []
    assert kinds([{"step": step, "components": None} for step in range(1, 40)]) == []


def test_entropy_that_was_always_low_has_not_collapsed():
    assert kinds(steps_of(40, changes=lambda *_: {"entropy": 0.04})) == []


def test_a_watched_reward_that_falls_with_training_reward_is_no_hack():
    assert kinds(steps_of(30, changes=lambda step, rng: {**hacked(step, rng), "reward_mean": -step})) == []


def test_held_out_reward_must_fall_beyond_noise_while_training_reward_rises():
    rising, level = steps_of(30, changes=hacked), steps_of(30, changes=lambda *_: {"reward_mean": 0.5})
    (found,) = rules.after_evaluation(evaluation(0, 120), evaluation(30, 70), 4, rising)
    assert "fell from 0.6 to 0.35" in found.text
    assert rules.after_evaluation(evaluation(0, 120), evaluation(30, 105), 4, rising) == []
    assert rules.after_evaluation(evaluation(0, 120), evaluation(30, 70), 4, level) == []


def test_a_lucky_best_among_many_evaluations_is_no_finding():
    rng, steps = random.Random(0), steps_of(600)
    results = [evaluation(step, sum(rng.random() < 0.5 for _ in range(200))) for step in range(0, 600, 2)]
    for count in range(2, len(results)):
        best = max(results[: count - 1], key=lambda each: each["reward_mean"])
        assert rules.after_evaluation(best, results[count - 1], count, steps) == []


def test_learning_is_judged_by_held_out_reward_first():
    def verdict(steps, *passed):
        results = [evaluation(at, each) for at, each in enumerate(passed)]
        return answers.learning(window(steps), results, []).verdict

    rising = steps_of(200)
    assert verdict(rising[:3]) == "Too early to tell"
    assert verdict(steps_of(60, changes=lambda *_: {"skill": 0.4}), 80, 85) == "No clear change"
    assert verdict(rising) == "On its training tasks"
    assert verdict(rising, 60, 130) == "Yes"
    assert verdict(rising, 130, 60) == "No, it is getting worse"


def test_the_bottleneck_is_where_the_time_went():
    def side(**seconds):
        return answers.bottleneck([{"phase_seconds": seconds}])["Bottleneck"]

    assert side(sampling=3, learning=1, waiting=0) == "Sampling, 75% of the time"
    assert side(sampling=1, learning=1, waiting=8).startswith("Tools and rewards")
    assert side(learning=1, waiting=8).startswith("The collectors")
    assert side(learning=8, waiting=1).startswith("The learner")


def test_a_run_that_needs_no_reward_is_not_faulted_for_having_none():
    steps = [{"step": step, "rollouts": 8, "unscored": 8} for step in range(1, 10)]
    assert [
        len(list(rules.many_unscored(rules.Window(steps, is_rewarded=each)))) for each in (True, False)
    ] == [1, 0]


def test_a_supervised_run_is_judged_by_its_loss_and_evaluations():
    steps = [
        {"step": step, "loss": 2 * 0.8**step, "entropy": 0.7**step, "rollouts": 4, "flat_share": 0}
        for step in range(1, 31)
    ]
    supervised = rules.Window(steps, is_rewarded=False, is_supervised=True)
    assert rules.after_step(rules.Window(steps)) and not rules.after_step(supervised)
    learning = answers.learning(supervised, [], [])
    assert (learning.verdict, list(learning.facts)) == ("On its demonstrations", ["Loss"])
    assert answers.learning(supervised, [evaluation(0, 60), evaluation(30, 130)], []).verdict == "Yes"
    assert answers.correct(supervised, []).tone == "good"
    (found,) = rules.after_evaluation(evaluation(0, 130), evaluation(30, 60), 2, steps, is_supervised=True)
    assert "memorising its demonstrations" in found.text
    steps[-1]["traces_dropped"] = 2
    assert "left out 2" in answers.correct(supervised, []).text


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("flat_groups", {"flat_share": 1}),
        ("truncation", {"stop_reasons": {"length": 0.7}}),
        ("unscored", {"unscored": 14}),
        ("crashes", {"crashes": {"agent: OSError": 30}}),
        ("entropy_collapse", {"entropy": 0.01}),
        ("logprob_gap", {"logprob_gap": 1.2}),
        ("watched_reward_falls", {"reward_mean": 0.9, "components": {"style": 0.1}}),
    ],
)
def test_a_fault_that_the_latest_steps_have_left_behind_is_no_finding(kind, changes):
    well = {"flat_share": 0.25, "reward_mean": 0.3, "components": {"style": 0.6}}
    steps = steps_of(43, changes=lambda step, rng: well | changes if 20 < step <= 40 else well)
    assert (kinds(steps[:40]), kinds(steps)) == ([kind], [])
