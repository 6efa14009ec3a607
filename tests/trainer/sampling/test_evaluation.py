from itertools import combinations
from statistics import fmean

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollouts.collection.mixture import Source
from rollouts.prompts.tasks import Tasks
from rollouts.types import Group, Rollout
from tests.support.training import ROWS, environment, train
from trainer.config import EvaluationConfig
from trainer.config.sections import EvalSettings
from trainer.jobs.evaluation import run_evaluation
from trainer.metrics.intervals import interval, pass_at
from trainer.sampling.evaluation import summarise
from trainer.store.memory import MemoryStore


@given(st.lists(st.booleans(), min_size=1, max_size=8), st.data())
def test_pass_at_k_is_the_mean_over_all_subsets(passes, data):
    k = data.draw(st.integers(1, len(passes)))
    assert pass_at(k, len(passes), sum(passes)) == pytest.approx(fmean(map(any, combinations(passes, k))))


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([0] * 10, (0, 0.2775)),
        ([1] * 8 + [0] * 2, (0.4902, 0.9433)),
        ([2, 4, 6], (-0.9683, 8.9683)),
        (range(11), (2.7719, 7.2281)),
        ([0.5], None),
    ],
)
def test_intervals_match_the_tables(values, expected):
    assert interval(list(values)) == pytest.approx(expected, abs=2e-3)


def test_tasks_weigh_the_same_and_unscored_rollouts_nothing():
    rewards = [[1, 0, 0], [1, None, None], [None] * 3]
    groups = [
        Group(task, [Rollout([], reward=reward) for reward in each]) for task, each in enumerate(rewards)
    ]
    record = summarise(0, groups, EvalSettings(samples=3, temperature=1), 0.0)
    assert (record.tasks, record.reward_mean, record.metrics["unscored"]) == (2, pytest.approx(2 / 3), 5)
    rates = {k: rate["mean"] for k, rate in record.metrics["pass_at"].items()}
    assert rates == pytest.approx({"1": 2 / 3, "2": 2 / 3, "3": 1})


@pytest.mark.parametrize("lora", [None, {"rank": 4}])
async def test_a_checkpoint_scores_as_it_did_in_its_run(tiny_model, tmp_path, lora):
    held_out = {"tasks": 5, "samples": 4, "temperature": 0.8, "top_p": 0.9, "max_tokens": 6}
    run = await train(tiny_model, tmp_path, held_out=True, lora=lora, eval=held_out)
    spec, store = environment(), MemoryStore()
    config = EvaluationConfig.model_validate({"model": str(tiny_model), "eval": held_out})
    for checkpoint in (None, run.store.checkpoints[3]):
        await run_evaluation(config, [Source("words", spec, Tasks("words", ROWS, spec))], store, checkpoint)
    found, expected = (
        [(r.step, r.tasks, r.reward_mean) for r in each.evaluations] for each in (store, run.store)
    )
    assert found == expected and found[0][2] != found[1][2]
