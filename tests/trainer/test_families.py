"""Every family, as a tiny model with its real chat template, against transformers and peft alone."""

import functools
import random

import peft
import pytest
import torch

from tests.support.dense import TEMPERATURE, dense_loss, random_groups
from tests.support.families import FAMILIES, load_plain, save_family
from tests.support.ranks import alone, configured
from tests.support.training import series, train
from trainer.algorithm.batch import make_batch

pytestmark = pytest.mark.parametrize("family", FAMILIES)
all_weights_and_lora = pytest.mark.parametrize("lora", [None, {"rank": 4}], ids=["all", "lora"])


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return functools.cache(lambda family: save_family(tmp_path_factory.mktemp(family), family))


@pytest.fixture(autouse=True)
def no_benchmark(monkeypatch):
    monkeypatch.setattr("trainer.learner.rank_worker.peak_flops", lambda _: 1.0)


def gradients(module):
    return {name: each.grad for name, each in module.named_parameters() if each.grad is not None}


@all_weights_and_lora
async def test_the_trees_gradient_is_the_dense_one(family, lora, folders, tmp_path):
    sampling = {"temperature": TEMPERATURE, "max_tokens": 4}
    config = configured(folders(family), {}, lora=lora, sampling=sampling, gradient_checkpointing=bool(lora))
    plain = own = load_plain(folders(family))
    async with alone(config) as learner:
        policy = learner.models.policy
        assert policy.why_no_trees is None
        if lora:
            for each in learner.parameters:
                each.data.normal_(std=0.05)
            await learner.save_adapter(tmp_path)
            plain = peft.PeftModel.from_pretrained(own, tmp_path, is_trainable=True)
        groups = random_groups(random.Random(family), plain)
        metrics = await learner.compute_gradients(make_batch(groups, config).samples)
        (expected_loss := dense_loss(plain, plain, groups, config)).backward()
    found, expected = gradients(policy.module), gradients(own)
    assert metrics["loss"] == pytest.approx(expected_loss.item(), rel=1e-4, abs=1e-5)
    assert metrics["tokens_computed"] < metrics["tokens_dense"] and found.keys() == expected.keys()
    scale = torch.nn.utils.get_total_norm(expected.values())
    for name, each in expected.items():  # One by one, so that no small parameter, such as a sink, hides.
        assert (found[name] - each).norm() <= 1e-3 * each.norm() + 1e-6 * scale, name


@pytest.mark.parametrize("settings", [{}, {"lora": {"rank": 4}, "base_weights": "nf4"}], ids=["all", "qlora"])
async def test_sampler_and_learner_agree(family, settings, folders, tmp_path):
    run = await train(folders(family), tmp_path, steps=2, max_staleness=0, device="cpu", **settings)
    assert max(series(run, "logprob_gap")) < 1e-4 and min(series(run, "grad_norm")) > 0
    assert not run.store.notices
