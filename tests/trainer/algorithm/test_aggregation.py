"""`normalize_then_sum`. The expected values in `data/` are what TRL 1.21's GRPOTrainer computes, in float64."""

import asyncio
import json
from pathlib import Path

import pytest

from rollouts.errors import InvalidInput
from rollouts.rewards.base import Assignment
from rollouts.rewards.config import EnvironmentReward
from rollouts.rewards.scorer import Scorer
from rollouts.schema import parse
from rollouts.types import Call, Group, Rollout, Score
from trainer.algorithm.advantages import advantages, is_flat
from trainer.algorithm.batch import make_batch
from trainer.config import RunConfig
from trainer.config.sections import AdvantageConfig

CASES = json.loads((Path(__file__).parent / "data" / "normalize_then_sum.json").read_text())
APART = AdvantageConfig(aggregation="normalize_then_sum")


class Listed:
    def __init__(self, values):
        self.values = values

    async def score(self, assignment, rollouts):
        return [Score(error=each) if isinstance(each, str) else Score(each) for each in self.values]


def scored(rows, weights=(1, 1)):
    """A row has a rollout's value for each component, or its error."""
    rollouts = [Rollout([Call([1], [2], [-1.0], [0])]) for _ in rows]
    components = [
        (EnvironmentReward(name=f"c{at}", weight=weight), Listed([row[at] for row in rows]))
        for at, weight in enumerate(weights)
    ]
    asyncio.run(Scorer(components).score(Assignment({}, []), rollouts))
    return rollouts


@pytest.mark.parametrize("case", CASES)
def test_it_agrees_with_trl(case):
    found = advantages([scored(rows, case["weights"]) for rows in case["groups"]], APART)
    assert [each or 0.0 for group in found for each in group] == pytest.approx(case["expected"], abs=1e-7)


def test_an_unscored_rollouts_other_components_are_in_no_baseline():
    rows = [[1, 0.2], [0, 0.3], [0, 0.9]]
    (alone,) = advantages([scored(rows)], APART)
    assert advantages([scored([*rows, [50, "It broke."]])], APART) == [[*alone, None]]


def test_a_watched_component_has_no_say():
    assert is_flat(scored([[1, 5], [1, 9]], weights=(1, 0)), APART)


def test_equal_sums_of_differing_components_are_not_flat():
    groups = [Group(0, scored([[2, 0, 0], [0, 1, 1]], weights=(1, 1, 1)))]
    assert make_batch(groups, RunConfig(model="any")).flat == {0}
    batch = make_batch(groups, RunConfig(model="any", advantage=APART))
    assert batch.flat == set() and [sample.advantage > 0 for sample in batch.samples] == [False, True]


def test_components_that_cancel_are_flat():
    assert advantages([scored([[1, 0], [0, 1], [0, 1]])], APART) == [[0.0] * 3]


def test_it_is_never_scaled_by_the_group_twice():
    with pytest.raises(InvalidInput) as refusal:
        parse(RunConfig, {"model": "any", "advantage": {**APART.model_dump(), "scale": "group"}})
    assert list(refusal.value.problems) == ["advantage.scale"]
