"""Weights on their way from the learner to an engine with a copy of its own."""

from contextlib import asynccontextmanager

import pytest

from rollouts.engines.torch_replica import TorchReplica
from rollouts.engines.weight_check import StaleWeights
from tests.support.models import save_tiny_model
from tests.support.training import environment, series, training
from trainer.sampling.engine_choice import Choice
from trainer.sampling.engines import open_replica

LORA = {"rank": 4}


@pytest.fixture(autouse=True)
def engine_apart(monkeypatch):
    """A colocated run gives a torch replica what it would give vLLM."""

    @asynccontextmanager
    async def open_torch(_, *arguments):
        async with open_replica(Choice("torch", [], None, None), *arguments) as engine:
            yield engine

    monkeypatch.setattr(
        "trainer.sampling.engines.choose_engine", lambda *_, **__: Choice("vllm", [], None, None)
    )
    monkeypatch.setattr("trainer.jobs.training.open_replica", open_torch)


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
