"""Runs that are resumed with changes, and LoRA forks."""

import json
import shutil

import peft
import pytest
import torch
from transformers import AutoModelForCausalLM

from rollouts import CoppiceError
from tests.support.checkpoints import gap, logprobs, save_checkpoint
from tests.support.models import save_tiny_model
from tests.support.training import environment, series, train
from tests.trainer.test_resuming import resumed_from, stored_bytes
from trainer.config import RunConfig
from trainer.config.changes import Effect
from trainer.jobs.export import export_checkpoint
from trainer.learner.forking import start_of
from trainer.sampling.vllm_limits import obstacles
from trainer.store.manifest import read_manifest

LORA = {"rank": 2}
CONSTANT = "def reward(completion):\n    return 0.0"


def last(run):
    return run.store.checkpoints[run.version]


def by_peft(base, adapter):
    return logprobs(peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), adapter))


def saved_parent(base, folder, **options):
    lora = {"r": 2, "lora_alpha": 4, "target_modules": "all-linear"}
    save_checkpoint(folder, AutoModelForCausalLM.from_pretrained(base), base, lora=lora, **options)
    return folder


@pytest.fixture
def parent(tiny_model, tmp_path):
    return saved_parent(tiny_model, tmp_path / "parent")


async def test_a_run_that_ended_on_flat_groups_trains_on_with_a_repaired_reward(tiny_model, tmp_path):
    shared = {"max_flat_steps": 2, "max_staleness": 0}
    with pytest.raises(CoppiceError, match="all flat"):
        await train(tiny_model, tmp_path / "a", environment(CONSTANT), steps=2, **shared)
    saved, shared = tmp_path / "a" / "step-2", shared | {"changed": Effect.SCORING}
    with pytest.raises(CoppiceError, match="all flat"):  # With no further step, nothing has been repaired.
        await train(tiny_model, tmp_path / "b", steps=2, **shared, **resumed_from(saved))
    decay = {"learning_rate": 0.01, "schedule": "linear"}
    more = await train(tiny_model, tmp_path / "c", steps=4, optimizer=decay, **shared, **resumed_from(saved))
    assert series(more, "learning_rate") == [0.005, 0.0025] and all(series(more, "grad_norm"))
    assert more.store.notices == [
        "The linear decay now spans 4 steps, so step 3 has a learning rate of 0.005."
    ]


async def test_a_lora_fork_trains_its_parents_adapter_and_keeps_it_as_the_reference(tmp_path):
    base = save_tiny_model(tmp_path / "base")
    parent = saved_parent(base, tmp_path / "parent")
    began = by_peft(base, parent)
    shared = {"lora": LORA, "loss": {"kl_beta": 0.1}, "deterministic": True, "gradient_checkpointing": True}
    whole = await train(parent, tmp_path / "whole", steps=2, checkpoints={"every": 1}, **shared)
    rest = await train(
        parent, tmp_path / "rest", steps=2, **shared, **resumed_from(whole.store.checkpoints[1])
    )
    assert stored_bytes(last(rest)) == stored_bytes(last(whole))
    assert series(whole, "kl")[0] == 0 < series(whole, "kl")[1]
    with rest.learner.models.reference() as reference:
        assert gap(plain_logprobs(reference), canary_of(base, parent)) < 1e-4
    assert gap(plain_logprobs(rest.learner.models.policy), canary_of(base, last(rest))) < 1e-4
    assert gap(by_peft(base, last(rest)), began) > 0.01

    shutil.rmtree(parent)
    export_checkpoint(last(rest), tmp_path / "export", merged=False)
    exported = json.loads((tmp_path / "export" / "adapter_config.json").read_text())
    assert (exported["r"], exported["base_model_name_or_path"]) == (2, str(base))
    save_tiny_model(base, seed=5)
    with pytest.raises(CoppiceError, match="has changed since step 2"):
        export_checkpoint(last(rest), tmp_path / "again", merged=False)


def plain_logprobs(model):
    return torch.tensor(model.exact_logprobs(list(range(20, 41))))


def canary_of(base, adapter):
    return by_peft(base, adapter)[range(20), range(21, 41)]


@pytest.mark.full
async def test_a_fork_that_was_saved_as_a_stack_goes_on_as_one(parent, tmp_path):
    shared = {"steps": 2, "deterministic": True, "checkpoints": {"every": 1}}
    whole = await train(parent, tmp_path / "whole", lora={**LORA, "stack": True}, **shared)
    rest = await train(
        parent, tmp_path / "rest", lora=LORA, **shared, **resumed_from(whole.store.checkpoints[1])
    )
    assert stored_bytes(last(rest)) == stored_bytes(last(whole))
    assert not read_manifest(last(rest)).continues_adapter


def test_vllm_is_given_the_base_of_the_parent(tiny_model, parent):
    start = start_of(RunConfig(model=str(parent), lora=LORA), parent)
    assert (start.base, start.for_engine.model) == (tiny_model, str(tiny_model))
    assert not list(obstacles(start.for_engine, start.base, None, on_gpu=False))


@pytest.mark.parametrize(
    ("settings", "name"),
    [
        ({"lora": {"rank": 4, "alpha": 4}}, "lora.rank"),
        ({"lora": {**LORA, "alpha": 1}}, "lora.alpha"),
        ({"lora": {**LORA, "target_modules": ["q_proj"]}}, "lora.target_modules"),
        ({"lora": LORA, "base_weights": "float32"}, "base_weights"),
    ],
)
def test_a_fork_that_asks_for_another_adapter_gets_it_on_top(tiny_model, tmp_path, settings, name):
    parent = saved_parent(tiny_model, tmp_path / "parent", base_weights="bfloat16")
    start = start_of(RunConfig(model=str(parent), **settings), parent)
    assert (start.base, start.adapter) == (parent, None) and f"another {name}," in start.why_stacked
    assert start_of(RunConfig(model=str(parent), lora=LORA), parent).config.base_weights == "bfloat16"
