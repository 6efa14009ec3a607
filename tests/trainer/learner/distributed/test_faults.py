"""Whatever goes wrong with one of the learner's processes, the others end soon and say why."""

import asyncio
import math
import os
import re
import socket
import subprocess
import sys
from dataclasses import replace

import psutil
import pytest
import torch

from rollouts import CoppiceError
from tests.support.models import save_tiny_model
from tests.support.ranks import (
    DDP,
    FSDP,
    WAIT_SECONDS,
    configured,
    other_ranks,
    random_samples,
    save,
    together,
)
from trainer.learner.checkpoints import read_optimizer
from trainer.learner.distributed.rendezvous import ProcessLost
from trainer.learner.launch import open_learner, serve_node

NODES = {"nodes": 2}


@pytest.fixture(autouse=True)
def nodes_meet_on_loopback(monkeypatch):
    monkeypatch.setenv("COPPICE_WORKER_ADDRESS", "127.0.0.1")


async def refusal(opening):
    with pytest.raises(CoppiceError) as raised:
        async with asyncio.timeout(2 * WAIT_SECONDS), opening:
            pass
    assert not other_ranks()
    return str(raised.value)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
async def test_cuda_without_a_gpu_is_refused_by_name(tiny_model):
    assert "device: cuda needs" in await refusal(open_learner(configured(tiny_model, DDP, device="cuda")))


async def test_a_leader_that_cannot_load_ends_the_other_nodes(tmp_path):
    nodes = []
    assert "no such folder" in await refusal(together(configured(tmp_path / "missing", NODES), nodes=nodes))
    assert isinstance(nodes[0].exception(), CoppiceError)


async def test_a_node_that_never_comes_is_named_and_strangers_are_refused(tiny_model, monkeypatch):
    monkeypatch.setattr("trainer.learner.launch.JOIN_SECONDS", 0.2)
    config = configured(tiny_model, NODES)

    async def invite(address):
        with pytest.raises(CoppiceError, match="belongs to another run"):
            await serve_node(address, 1, configured("another", NODES))
        with pytest.raises(CoppiceError, match="has no further node 2"):
            await serve_node(address, 2, config)

    assert "process 1 (on node 1) had not joined" in await refusal(open_learner(config, invite=invite))
    assert "nothing here can start the other nodes" in await refusal(open_learner(config))


async def test_a_node_says_when_it_cannot_reach_the_leader(tiny_model):
    config = configured(tiny_model, NODES)
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        with pytest.raises(CoppiceError, match=r"cannot be reached.*COPPICE_WORKER_ADDRESS"):
            await serve_node(f"127.0.0.1:{deaf.getsockname()[1]}", 1, config)
    with pytest.raises(CoppiceError, match="host:port"):
        await serve_node("no-port", 1, config)


@pytest.mark.parametrize(
    ("other_seed", "cause"),
    [
        (None, "(on node 1) failed: Model './model' was not found"),
        pytest.param(1, "other weights", marks=pytest.mark.full),
    ],
)
async def test_a_node_without_the_leaders_model_is_named(tmp_path, monkeypatch, other_seed, cause):
    save_tiny_model(tmp_path / "leader" / "model")
    save_tiny_model(tmp_path / "node" / ("unused" if other_seed is None else "model"), seed=other_seed or 0)
    config, nodes = configured("./model", NODES), []
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(filter(None, sys.path)))

    async def invite(address):
        monkeypatch.chdir(tmp_path / "node")
        nodes.append(asyncio.create_task(serve_node(address, 1, config)))
        while not other_ranks():
            await asyncio.sleep(0.05)
        monkeypatch.chdir(tmp_path / "leader")

    with pytest.raises(CoppiceError, match=re.escape(cause)):
        async with asyncio.timeout(2 * WAIT_SECONDS), open_learner(config, invite=invite):
            pass
    with pytest.raises(CoppiceError, match=re.escape(cause)):
        await asyncio.wait_for(nodes[0], WAIT_SECONDS)


@pytest.mark.full
async def test_cancelling_a_node_kills_its_processes(tiny_model):
    nodes = []
    async with together(configured(tiny_model, NODES), nodes=nodes) as learner:
        nodes[0].cancel()
        await asyncio.wait(nodes, timeout=WAIT_SECONDS)
        assert nodes[0].cancelled() and not other_ranks()
        with pytest.raises(CoppiceError, match="Node 1 of the learner was stopped"):
            await learner.compute_gradients(random_samples(0))


@pytest.mark.full
async def test_a_rank_that_freezes_is_given_up(tiny_model, tmp_path, monkeypatch):
    async with together(configured(tiny_model, DDP)) as learner:
        other_ranks()[1].suspend()
        monkeypatch.setattr("trainer.learner.distributed.coordinator.SILENCE_SECONDS", 3)
        with pytest.raises(ProcessLost, match="process 1 has been silent"):
            await asyncio.wait_for(learner.compute_gradients(random_samples(0)), WAIT_SECONDS)
        assert (await save(learner, tmp_path / "saved") / "model.safetensors").exists()


@pytest.mark.full
async def test_running_out_of_memory_under_fsdp_says_what_to_change(tiny_model, tmp_path):
    def run_out(*_):
        raise torch.OutOfMemoryError("CUDA")

    async with together(configured(tiny_model, FSDP)) as learner:
        learner.models.policy.layers[1].register_forward_pre_hook(run_out)
        for attempt in (learner.compute_gradients(random_samples(0)), save(learner, tmp_path / "lost")):
            with pytest.raises(CoppiceError, match=r"ran out of memory.*Lower token_budget"):
                await asyncio.wait_for(attempt, WAIT_SECONDS)


@pytest.mark.full
async def test_the_leaders_own_traceback_is_in_its_log(tiny_model, capsys):
    def faulty_layer(*_):
        raise ValueError("A bug.")

    async with together(configured(tiny_model, DDP)) as learner:
        learner.models.policy.layers[1].register_forward_pre_hook(faulty_layer)
        with pytest.raises(CoppiceError, match="ValueError: A bug"):
            await asyncio.wait_for(learner.compute_gradients(random_samples(0)), WAIT_SECONDS)
    assert "in faulty_layer" in capsys.readouterr().err


@pytest.mark.full
@pytest.mark.parametrize("spread", [DDP, FSDP], ids=["ddp", "fsdp"])
async def test_a_gradient_that_is_not_finite_on_one_rank_changes_no_weight(tiny_model, tmp_path, spread):
    async with together(configured(tiny_model, spread)) as learner:
        before = {name: each.clone() for name, each in (await learner.whole_weights()).items()}
        *sound, last = random_samples(0)
        await learner.compute_gradients([*sound, replace(last, weight=math.inf)])
        with pytest.raises(CoppiceError, match="step 1 is not finite"):
            await learner.update(1.0)
        torch.testing.assert_close(await learner.whole_weights(), before, rtol=0, atol=0)
        assert read_optimizer(await save(learner, tmp_path / "saved")) == {}
        await learner.compute_gradients(sound)  # Which a rank with spoilt weights would spoil.
        assert math.isfinite((await learner.update(1.0))["grad_norm"])


LEADER = """
import asyncio, sys
from trainer.config.run import RunConfig
from trainer.learner.launch import open_learner

async def invite(address):
    print(address, flush=True)

async def lead():
    async with open_learner(RunConfig.model_validate_json(sys.argv[1]), invite=invite):
        print("ready", flush=True)
        await asyncio.sleep(600)

asyncio.run(lead())
"""


@pytest.mark.full
async def test_no_process_outlives_a_killed_leader(tiny_model):
    config = configured(tiny_model, {**DDP, **NODES})
    command = [sys.executable, "-c", LEADER, config.model_dump_json()]
    leader = await asyncio.create_subprocess_exec(*command, stdout=subprocess.PIPE)
    try:
        async with asyncio.timeout(3 * WAIT_SECONDS):
            node = asyncio.create_task(
                serve_node((await leader.stdout.readline()).decode().strip(), 1, config)
            )
            assert await leader.stdout.readline() == b"ready\n"
        assert len(psutil.Process(leader.pid).children()) == 1
    finally:
        leader.kill()
    with pytest.raises(CoppiceError, match=r"leader at .* is gone"):
        await asyncio.wait_for(node, WAIT_SECONDS)
    # The leader's own rank holds the other end of this pipe for as long as it lives.
    assert await asyncio.wait_for(leader.stdout.read(), WAIT_SECONDS) == b"" and not other_ranks()
