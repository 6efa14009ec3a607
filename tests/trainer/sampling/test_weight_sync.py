"""Weights on their way from the learner to an engine with a copy of its own."""

import pytest

from rollouts.engines.torch_replica import TorchReplica
from rollouts.engines.weight_check import ROUNDING, StaleWeights
from tests.support.families import save_family
from tests.support.models import save_tiny_model
from tests.support.training import environment, series, training
from tests.support.vllm_runs import torch_in_place_of_vllm
from trainer.sampling.engines import torch_replica
from trainer.sampling.weight_sync import WeightSync

LORA = {"rank": 4}


@pytest.fixture(autouse=True)
def engine_apart(monkeypatch):
    torch_in_place_of_vllm(monkeypatch)


@pytest.mark.parametrize(("architecture", "lora"), [("llama", None), ("llama", LORA), ("qwen3_moe", None)])
async def test_a_copy_follows_the_learner_and_old_versions_are_removed(tmp_path, architecture, lora):
    model = save_tiny_model(tmp_path / "model", architecture)
    async with training(model, tmp_path, held_out=True, steps=4, max_staleness=0, lora=lora) as run:
        await run.run()
        kept = sorted(folder.name[:9] for folder in (tmp_path / "weights").iterdir())
    assert max(series(run, "logprob_gap")) < 1e-5 and series(run, "staleness_max") == [0] * 4
    assert kept == ["version-3", "version-4"]


async def test_a_flat_step_publishes_a_version_but_writes_nothing(tiny_model, tmp_path):
    async with training(tiny_model, tmp_path, environment("def reward(): return 1"), max_staleness=0) as run:
        await run.run()
        assert [folder.name[:9] for folder in (tmp_path / "weights").iterdir()] == ["version-0"]
    assert series(run, "staleness_max") == [0] * 3


@pytest.mark.parametrize("rate", [1e-2, 3e-6])
async def test_an_update_that_is_silently_skipped_ends_the_run(tiny_model, tmp_path, monkeypatch, rate):
    adapt, seen = TorchReplica._adapt, []

    def skipping(engine, *arguments):
        seen.append(1)
        if len(seen) != 3:
            adapt(engine, *arguments)

    monkeypatch.setattr(TorchReplica, "_adapt", skipping)
    settings = {"steps": 6, "lora": LORA, "max_staleness": 0, "optimizer": {"learning_rate": rate}}
    async with training(tiny_model, tmp_path, **settings) as run:
        with pytest.raises(ExceptionGroup) as caught:
            await run.run()
    assert caught.group_contains(StaleWeights, match="version 2") and run.version == 2


@pytest.mark.parametrize("family", ["qwen3_5_moe", "gemma4"])
async def test_full_weights_of_a_multimodal_class_arrive_whole(tmp_path, family):
    async with training(save_family(tmp_path / "model", family), tmp_path, steps=2, max_staleness=0) as run:
        await run.run()
    assert max(series(run, "logprob_gap")) < 1e-4 and min(series(run, "grad_norm")) > 0


@pytest.mark.parametrize("lora", [None, LORA], ids=["published", "base"])
async def test_weights_in_bfloat16_pass_the_check_of_a_float32_engine(tmp_path, monkeypatch, lora):
    """As with a learner on a GPU and a collector on a CPU."""

    async def in_float32(config, *arguments):
        return await torch_replica(config.model_copy(update={"base_weights": "float32"}), *arguments)

    model = save_family(tmp_path / "model", "qwen3", initializer_range=0.2)
    monkeypatch.setattr("trainer.sampling.engines.torch_replica", in_float32)
    monkeypatch.setattr("trainer.jobs.training.WeightSync", lambda *given: WeightSync(*given[:3], "bfloat16"))
    torch_in_place_of_vllm(monkeypatch)
    async with training(model, tmp_path, steps=2, max_staleness=0, lora=lora, base_weights="bfloat16") as run:
        await run.run()
    assert ROUNDING["float32"] < min(series(run, "logprob_gap")) < 0.1
