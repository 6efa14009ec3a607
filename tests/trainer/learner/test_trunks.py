"""Trunks where memory runs out, and in models that cannot have them. Their gradients are in test_invariant."""

import functools
import gc
import random
import weakref

import pytest
import torch

from rollouts.types import Call
from tests.support import models
from tests.trainer.learner.test_invariant import flat_gradient, learner_of
from trainer.algorithm.batch import Sample
from trainer.learner import trunks

PROMPT = random.Random(0).choices(range(3, 200), k=40)
SAMPLES = [Sample(Call(PROMPT, [10 + at] * 12, [-5.0] * 12, []), at, 1.0, 1.0) for at in range(4)]


@pytest.fixture
def folders(tmp_path, monkeypatch):
    monkeypatch.setattr("trainer.learner.rank_worker.peak_flops", lambda _: 1.0)
    monkeypatch.setitem(models.ARCHITECTURES, "diffllama", models.ARCHITECTURES["llama"])
    return functools.cache(lambda name, seed: models.save_tiny_model(tmp_path / f"{name}{seed}", name, seed))


async def gradient_of(learner, budget):
    learner.token_budget = budget
    await learner.compute_gradients(SAMPLES)
    return flat_gradient(learner.models.policy.module)


async def test_a_model_that_attends_twice_in_a_layer_is_computed_as_rows(folders):
    learner, _ = learner_of(folders, "diffllama", {"name": "sft"})
    assert learner.models.policy.why_no_trees == "it goes through a layer more than once in a pass"
    torch.testing.assert_close(
        await gradient_of(learner, 16), await gradient_of(learner, 10_000), atol=1e-4, rtol=1e-3
    )


async def test_trunks_that_do_not_fit_are_freed_and_at_last_given_up(folders, monkeypatch):
    learner, _ = learner_of(folders, "llama", {"name": "sft"}, gradient_checkpointing=True)
    expected, held, hidden = await gradient_of(learner, 10_000), [], trunks.OpenTrunks.hidden

    def without_room(self, model, pack):
        result = hidden(self, model, pack)
        if pack.trunk:
            held.extend(weakref.ref(each) for each in self._open[pack.trunk].outputs.values())
            raise torch.OutOfMemoryError
        return result

    monkeypatch.setattr(trunks.OpenTrunks, "hidden", without_room)
    torch.testing.assert_close(await gradient_of(learner, 64), expected, atol=1e-4, rtol=1e-3)
    gc.collect()
    assert held and not any(each() is not None for each in held)
