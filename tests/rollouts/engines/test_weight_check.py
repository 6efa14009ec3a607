import random

import pytest
import torch

from rollouts.engines.checksum import checksum_of
from rollouts.engines.weight_check import ROUNDING, StaleWeights, WeightCheck
from rollouts.engines.weights import Weights


def learner(version, distance):
    """Weights whose canary lies `distance` from the base model's."""
    return Weights(version, str(version), None, False, [-5 + distance * (-1) ** each for each in range(64)])


def engine(weights, error, batch=0):
    """What an engine that holds them answers. Its rounding depends on them, and on what else it computes."""
    noise = random.Random(f"{weights.version} {batch}")
    return [value + noise.gauss(0, error) for value in weights.canary]


def watching(dtype, error):
    watch, base = WeightCheck("The engine", ROUNDING[dtype]), learner(0, 0)
    watch.note_base(engine(base, error))
    watch.check(base, engine(base, error))
    return watch


@pytest.mark.parametrize(("dtype", "error"), [("float32", 1e-6), ("float32", 1e-4), ("bfloat16", 0.05)])
@pytest.mark.parametrize("step", [0, 1e-7, 1e-5, 1e-3, 0.1, 2])
def test_an_engine_that_follows_is_never_accused(dtype, error, step):
    watch, accused = watching(dtype, error), []
    for version in range(1, 200):
        weights = learner(version, version * step)
        try:
            watch.check(weights, engine(weights, error))
        except StaleWeights:
            accused.append(version)
    assert accused == []


def test_one_skipped_update_is_noticed_far_below_the_tolerance():
    watch, first = watching("float32", 1e-6), learner(1, 1e-4)
    watch.check(first, engine(first, 1e-6))
    with pytest.raises(StaleWeights, match="version 2: it still computes those of version 1"):
        watch.check(learner(2, 2e-4), engine(first, 1e-6))


def test_one_skipped_update_far_below_the_rounding_is_noticed_by_an_answer_that_repeats():
    watch, first = watching("bfloat16", 0.07), learner(1, 8e-4)
    watch.check(first, engine(first, 0.07))
    watch.check(first, engine(first, 0.07))
    with pytest.raises(StaleWeights, match="version 2: it still computes those of version 1"):
        watch.check(learner(2, 16e-4), engine(first, 0.07))


def test_where_no_answer_repeats_updates_add_up_until_they_show():
    watch = watching("bfloat16", 0.02)
    with pytest.raises(StaleWeights, match=r"version (7|8|9|10): it still computes those of version 0"):
        for version in range(1, 20):
            watch.check(learner(version, version * 0.01), engine(learner(0, 0), 0.02, batch=version))


def test_an_engine_that_fell_back_to_the_base_model_is_noticed_within_the_tolerance():
    watch, weights = watching("bfloat16", 0.02), learner(5, 0.3)
    watch.check(weights, engine(weights, 0.02))
    with pytest.raises(StaleWeights, match="those of the base model"):
        watch.check(weights, engine(learner(0, 0), 0.02, batch=1))


def test_steps_that_the_cast_drops_pass_while_they_are_within_rounding():
    watch, unmoved = watching("bfloat16", 0.02), engine(learner(0, 0), 0.02)
    watch.check(learner(1, 0.2), unmoved, may_round_away=True)
    with pytest.raises(StaleWeights, match="disagrees with the learner about version 2"):
        watch.check(learner(2, 0.6), unmoved, may_round_away=True)


@pytest.mark.parametrize("found", [-4.0, float("nan")])
def test_another_model_is_refused_at_the_first_check(found):
    with pytest.raises(StaleWeights, match="It holds another model"):
        WeightCheck("The engine", ROUNDING["float32"]).check(learner(0, 0), [found] * 64)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_checksum_ignores_layout_and_sees_the_least_change(dtype):
    tensor = torch.randn(6, 10, generator=torch.Generator().manual_seed(0)).to(dtype)
    whole = checksum_of(tensor)
    assert whole == checksum_of(tensor.T) == sum(map(checksum_of, tensor.split(3, dim=1)))
    tensor[0, 0] = tensor[0, 0].nextafter(torch.tensor(9, dtype=dtype))
    assert checksum_of(tensor) != whole
