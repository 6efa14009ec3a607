"""Compares a learner on several processes with one on a single process."""

import asyncio
import random
import tempfile
from contextlib import asynccontextmanager
from pathlib import Path

import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM

from rollouts.types import Call
from trainer.algorithm.batch import Sample
from trainer.config import RunConfig
from trainer.config.learner import LearnerConfig
from trainer.learner.checkpoints import commit_folder, read_optimizer
from trainer.learner.launch import open_learner, serve_node
from trainer.store.manifest import Manifest

DDP, FSDP = {"processes": 2}, {"processes": 2, "strategy": "fsdp"}
# At its default, gspo would clip every rollout here and leave no gradient to compare.
GSPO = {"name": "gspo", "epsilon_low": 0.9, "epsilon_high": 5}
LORA_WITH_KL = {"lora": {"rank": 3}, "loss": {"name": "cispo", "kl_beta": 0.5}}
WAIT_SECONDS = 60


def configured(model, learner, **settings):
    """Without momentum or clipping, AdamW's mean is the last gradient, which a checkpoint then holds whole."""
    # A large epsilon, or AdamW would blow rounding errors in tiny gradients up to a full step.
    optimizer = {"beta1": 0, "max_grad_norm": None, "epsilon": 1e-3, **settings.pop("optimizer", {})}
    defaults = {"model": str(model), "device": "cpu", "placement": "separate", "optimizer": optimizer}
    defaults["precision"] = "float32"
    return RunConfig.model_validate({**defaults, "learner": learner, **settings})


def alone(config, resume_from=None):
    return open_learner(config.model_copy(update={"learner": LearnerConfig()}), resume_from)


@asynccontextmanager
async def together(config, resume_from=None, nodes=None):
    """Serves the other nodes from this process, as tasks that it adds to `nodes`."""
    served = [] if nodes is None else nodes

    async def invite(address):
        others = range(1, config.learner.nodes)
        served.extend(asyncio.create_task(serve_node(address, node, config)) for node in others)

    try:
        async with open_learner(config, resume_from, invite=invite) as learner:
            yield learner
    finally:
        outcomes = await asyncio.wait_for(asyncio.gather(*served, return_exceptions=True), WAIT_SECONDS)
    assert nodes is not None or not any(outcomes)
    assert not other_ranks()


def other_ranks():
    """Those that this process has started, by rank."""
    children = (each for each in psutil.Process().children() if each.status() != psutil.STATUS_ZOMBIE)
    return {
        int(each.cmdline()[-1]): each for each in children if "trainer.learner.rank_main" in each.cmdline()
    }


def kill_during_a_pass(rank, learner):
    def kill(*_):
        hook.remove()
        rank.kill()

    hook = learner.models.policy.layers[0].register_forward_pre_hook(kill)


def random_samples(seed, rollouts=5, calls=3):
    """Each rollout's calls lie in different branches of the tree, so that packs and ranks split it."""
    chance = random.Random(seed)

    def tokens(most):
        return [chance.choice([5, 6, 7]) for _ in range(chance.randint(1, most))]

    samples = []
    for rollout in range(rollouts):
        advantage = chance.uniform(-1, 1)
        for branch in range(calls):
            output = tokens(4)
            call = Call([10 + branch, *tokens(6)], output, [chance.uniform(-7, -5) for _ in output], [])
            samples.append(Sample(call, rollout, advantage, 1 / (rollouts * calls)))
    return samples


async def step(learner, samples, budget=1000, rate=1e-2):
    """The step's metrics, and its gradient."""
    learner.token_budget = budget
    metrics = await learner.compute_gradients(samples)
    metrics |= await learner.update(rate)
    with tempfile.TemporaryDirectory() as folder:
        state = read_optimizer(await save(learner, Path(folder) / "saved"))
        return metrics, {name: each["exp_avg"].clone() for name, each in state.items()}


def assert_close(found, expected, tolerance=1e-4):
    assert found.keys() == expected.keys()
    found, expected = (
        torch.cat([each[name].flatten().cpu() for name in found]) for each in (found, expected)
    )
    assert expected.norm() > 0 and (found - expected).norm() <= tolerance * expected.norm()


async def assert_same_step(several, one, samples, budget=1000, tolerance=1e-4):
    (metrics, gradient), (expected, expected_gradient) = [
        await step(each, samples, budget) for each in (several, one)
    ]
    assert_close(gradient, expected_gradient, tolerance)
    assert metrics.keys() == expected.keys() and metrics["mfu"] > 0
    for name in ("loss", "grad_norm", "entropy", "logprob_gap", "clipped_share", "kl", "tokens_dense"):
        assert metrics.get(name, 0) == pytest.approx(
            expected.get(name, 0), rel=tolerance, abs=tolerance / 10
        ), name
    assert_close(await several.whole_weights(), await one.whole_weights(), tolerance)


async def assert_same_steps(several, one, tolerance=1e-4):
    """With one pack for each rank, with uneven numbers of packs, and with work for one rank alone."""
    for seed, budget in enumerate([1000, 14, 1]):
        await assert_same_step(several, one, random_samples(seed), budget, tolerance)
    await assert_same_step(several, one, random_samples(3, rollouts=1, calls=1), tolerance=tolerance)
    assert await several.canary() == pytest.approx(await one.canary(), abs=10 * tolerance)


async def save(learner, folder):
    policy = learner.models.policy
    await learner.write_checkpoint(
        Manifest(policy.version, policy.name, None, 0.0, None, base_weights=learner.models.base_weights),
        folder,
    )
    commit_folder(folder)
    return folder


def stored_weights(folder):
    return dict(AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False).named_parameters())
