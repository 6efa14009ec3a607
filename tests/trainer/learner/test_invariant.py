"""However a step is cut up, its loss and gradients are those of plain dense rows."""

import asyncio
import functools
import random

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

from rollouts.modeling import attention
from tests.support.dense import TEMPERATURE, dense_loss, random_groups
from tests.support.models import ARCHITECTURES, save_tiny_model
from tests.trainer.algorithm.test_reference_values import SETTINGS
from trainer.algorithm.batch import make_batch
from trainer.config import RunConfig
from trainer.learner import gradients
from trainer.learner.learner import Learner
from trainer.learner.models import load_models
from trainer.learner.rank_worker import RankWorker

LOSSES = {**SETTINGS, **{f"distill_{beta}": {"name": "distill", "beta": beta} for beta in (0, 0.3, 1)}}
# At its default, gspo would clip every rollout here and leave no gradient to compare.
LOSSES["gspo"] = {"name": "gspo", "epsilon_low": 0.3, "epsilon_high": 0.3}
LOSSES["sft"] = {"name": "sft"}
BY_TURN = {"credit": "turn", "discount": 0.9}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return functools.cache(lambda name, seed: save_tiny_model(tmp_path_factory.mktemp(name), name, seed))


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    """So that these small trees have several tiles and chunks."""
    monkeypatch.setitem(attention.TILE_LIMITS, "cpu", (3, 7))
    monkeypatch.setitem(gradients.LOGITS_PER_CHUNK, "cpu", 4000)
    monkeypatch.setattr("trainer.learner.rank_worker.peak_flops", lambda _: 1.0)


def plain(folder):
    return AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")


def learner_of(folders, architecture, loss, **options):
    """With a reference and a teacher whose weights are not the policy's."""
    folder, other = folders(architecture, 0), folders(architecture, 1)
    loss = {**loss, "teacher": str(other)} if loss.get("name") == "distill" else loss
    sampling = {"temperature": TEMPERATURE, "max_tokens": 4}
    config = RunConfig.model_validate({"model": str(folder), "loss": loss, "sampling": sampling, **options})
    models = load_models(config, torch.device("cpu"))
    if models.frozen_copy:
        models.frozen_copy.module.load_state_dict(plain(other).state_dict())
    return Learner(RankWorker(models, config), config), config


def flat_gradient(module):
    found = torch.cat(
        [(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in module.parameters()]
    )
    module.zero_grad()
    return found


# All that take no tree are computed alike, so one of them meets every loss.
CASES = [
    (each, loss)
    for each in ARCHITECTURES
    for loss in (["gspo"] if each in ("mamba", "llama4_text") else LOSSES)
]


@pytest.mark.parametrize(
    ("architecture", "loss", "credit"),
    [
        pytest.param(
            each, loss, "rollout", marks=[] if each == "llama" or loss == "gspo" else pytest.mark.full
        )
        for each, loss in CASES
    ]
    + [("llama", loss, "turn") for loss in SETTINGS if SETTINGS[loss].get("name") != "gspo"],
)
def test_packed_gradients_equal_dense_ones(folders, architecture, loss, credit):
    advantage = BY_TURN if credit == "turn" else {}
    learners = [
        learner_of(folders, architecture, LOSSES[loss], gradient_checkpointing=on, advantage=advantage)
        for on in (False, True)
    ]
    config = learners[0][1]
    module, other = plain(folders(architecture, 0)), plain(folders(architecture, 1))

    @settings(max_examples=8 if (architecture, credit) == ("llama", "rollout") else 2)
    @given(seed=st.integers(0, 2**32), budget=st.integers(1, 30))
    def check(seed, budget):
        chance = random.Random(f"{architecture} {loss} {seed}")
        groups = random_groups(chance, module)
        samples = make_batch(groups, config).samples
        expected_loss = dense_loss(module, other, groups, config)
        expected_loss.backward()
        expected = flat_gradient(module)
        assume(expected.norm() > 0)
        for (learner, _), tokens in zip(learners, chance.sample([budget, 10_000], 2), strict=True):
            learner.token_budget = tokens
            metrics = asyncio.run(learner.compute_gradients(samples))
            assert metrics["loss"] == pytest.approx(expected_loss.item(), rel=1e-4, abs=1e-5)
            assert (flat_gradient(learner.models.policy.module) - expected).norm() <= 1e-4 * expected.norm()

    check()


@pytest.mark.parametrize(
    "architecture", [each for each in ARCHITECTURES if each not in ("mamba", "llama4_text")]
)
async def test_trunks_below_trunks_give_the_dense_gradient(folders, architecture):
    learner, config = learner_of(
        folders, architecture, {"kl_beta": 0.1}, gradient_checkpointing=True, token_budget=1
    )
    module, other = plain(folders(architecture, 0)), plain(folders(architecture, 1))
    groups = random_groups(random.Random(3), module)
    await learner.compute_gradients(make_batch(groups, config).samples)
    depths = {len(pack.trunk.chain) for pack in learner._worker.packs["accumulate"][0] if pack.trunk}
    assert learner.models.without_trees or max(depths) > 1
    dense_loss(module, other, groups, config).backward()
    expected = flat_gradient(module)
    assert (flat_gradient(learner.models.policy.module) - expected).norm() <= 1e-4 * expected.norm()


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError("CUDA"), RuntimeError("DefaultCPUAllocator: can't allocate memory")]
)
async def test_running_out_of_memory_halves_the_budget_and_changes_nothing(folders, error):
    learner, config = learner_of(folders, "llama", {"name": "gspo", "epsilon_high": 0.5, "epsilon_low": 0.5})
    module = learner.models.policy.module
    samples = make_batch(random_groups(random.Random(3), plain(folders("llama", 0))), config).samples
    expected_loss, expected = (await learner.compute_gradients(samples))["loss"], flat_gradient(module)
    limit = max(len(sample.call.ids) for sample in samples)

    def run_out(gradient):  # In the body's backward pass, when the head's gradients are already there.
        if gradient.shape[1] > limit:
            raise error

    module.model.layers[0].register_forward_hook(
        lambda _, __, output: output.register_hook(run_out) and None if output.requires_grad else None
    )
    assert (await learner.compute_gradients(samples))["loss"] == pytest.approx(expected_loss, abs=1e-6)
    assert learner.token_budget < 2 * limit
    assert (flat_gradient(module) - expected).norm() <= 1e-5 * expected.norm()
    limit = 1
    with pytest.raises(Exception, match="out of memory on single traces"):
        await learner.compute_gradients(samples)
