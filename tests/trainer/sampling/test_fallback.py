"""`auto` with a server that dies as it starts, or that starts and computes another model."""

import asyncio
import json
from types import SimpleNamespace

import psutil
import pytest
import torch

from rollouts import CoppiceError
from rollouts.collection.mixture import Source
from rollouts.engines.torch_replica import TorchReplica
from rollouts.prompts.tasks import Tasks
from rollouts.runtime.wake_up import WakeUp
from rollouts.schema import parse
from tests.support.models import save_tiny_model
from tests.support.training import ROWS, environment, series, train, training
from tests.support.vllm_runs import MOCK, WeightSync, choose_vllm, request, script_the_server
from tests.support.waiting import is_alive
from trainer.config import EvaluationConfig, RunConfig
from trainer.jobs.collector import run_collector
from trainer.jobs.evaluation import run_evaluation
from trainer.sampling.engine_choice import Choice
from trainer.store.memory import MemoryStore

DIES = "echo 'RuntimeError: Failed to find C compiler.'; exit 1"
CAUSES = {
    DIES: "did not start: it exited with code 1: RuntimeError: Failed to find C compiler.",
    MOCK: "disagrees with the learner about version",
}
AUTO = {"engine": {"kind": "auto"}, "lora": {"rank": 4}, "max_staleness": 0, "steps": 2}
either_fault = pytest.mark.parametrize("script", CAUSES, ids=["start", "check"])


@pytest.fixture
def model(tmp_path, monkeypatch):
    choose_vllm(monkeypatch)
    return save_tiny_model(tmp_path / "model")


def assert_fell_back(store, script):
    [notice] = store.notices
    assert notice.startswith("The torch engine samples in place of vLLM.") and CAUSES[script] in notice


def server_is_alive(model):
    pid, _ = json.loads((model / "started.json").read_text())
    return psutil.pid_exists(pid) and is_alive(psutil.Process(pid))


@either_fault
async def test_a_colocated_run_takes_back_the_whole_gpu_and_trains(model, tmp_path, monkeypatch, script):
    script_the_server(tmp_path, monkeypatch, script)
    shares = []
    monkeypatch.setattr(
        "trainer.sampling.engines.choose_engine", lambda *_, **__: Choice("vllm", [], 0.75, None)
    )
    monkeypatch.setattr(torch.cuda, "set_per_process_memory_fraction", lambda share, _: shares.append(share))
    async with training(model, tmp_path, **AUTO) as run:
        assert shares == [0.25, 1.0] and not (script == MOCK and server_is_alive(model))
        await run.run()
    assert_fell_back(run.store, script)
    assert max(series(run, "logprob_gap")) < 1e-5 and run.version == 2


@pytest.mark.parametrize("engine", [{"kind": "vllm"}, {"vllm": {"own_devices": True}}], ids=str)
async def test_settings_that_need_vllm_fail_with_the_cause(model, tmp_path, monkeypatch, engine):
    """A colocated FSDP learner, which has no whole model for the torch engine, must have the second."""
    script_the_server(tmp_path, monkeypatch, DIES)
    with pytest.raises(CoppiceError, match=CAUSES[DIES]):
        await train(model, tmp_path, **{**AUTO, "engine": engine})


async def test_a_fault_of_the_learner_is_not_blamed_on_the_server(model, tmp_path, monkeypatch):
    script_the_server(tmp_path, monkeypatch, MOCK)
    (tmp_path / "weights").touch()
    with pytest.raises(CoppiceError, match="could not be published"):
        await train(model, tmp_path, **AUTO)


@either_fault
async def test_a_separate_collector_gives_the_torch_engine_the_published_weights(
    model, tmp_path, monkeypatch, script
):
    script_the_server(tmp_path, monkeypatch, script)
    learner, store, followed = (
        WeightSync(model, tmp_path, lora_rank=4).step(),
        MemoryStore(),
        SimpleNamespace(),
    )
    weights = learner.publish()
    store.changed, store.published = WakeUp(), lambda: asyncio.sleep(0, weights)

    async def follow(_, engine, *__):
        followed.engine, followed.call = engine, await engine.generate(request())

    monkeypatch.setattr("trainer.jobs.collector.follow", follow)
    config = parse(RunConfig, {"model": str(model), **AUTO, "placement": "separate"})
    await run_collector(config, 1, None, lambda: asyncio.sleep(0, sources()), store)
    assert_fell_back(store, script)
    assert isinstance(followed.engine, TorchReplica) and max(learner.gaps(followed.call)) < 1e-4


async def test_an_evaluation_scores_the_adapter_as_the_torch_engine_does(model, tmp_path, monkeypatch):
    script_the_server(tmp_path, monkeypatch, DIES)
    adapter = WeightSync(model, tmp_path, lora_rank=4).step(0.3).publish().folder

    async def evaluated(folder):
        config = parse(EvaluationConfig, {"model": str(folder), "eval": {"max_tokens": 6}})
        await run_evaluation(config, sources(), store := MemoryStore())
        [record] = store.evaluations
        return store, [each.calls[0].output_ids for group in record.groups for each in group.rollouts]

    store, replies = await evaluated(adapter)
    assert_fell_back(store, DIES)
    monkeypatch.undo()
    assert (await evaluated(adapter))[1] == replies != (await evaluated(model))[1]


def sources():
    return [Source("words", spec := environment(), Tasks("words", ROWS, spec), None)]
