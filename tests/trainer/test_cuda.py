"""These need only `trainer` and `rollouts`, and are skipped without a GPU."""

import asyncio
from contextlib import nullcontext

import numpy as np
import pytest
import torch

from rollouts import CoppiceError
from rollouts.modeling.attention import Path
from rollouts.modeling.device import on_device
from rollouts.modeling.language_model import LanguageModel
from rollouts.modeling.loading import load_module
from tests.support.models import save_tiny_model
from tests.support.ranks import (
    DDP,
    FSDP,
    GSPO,
    LORA_WITH_KL,
    WAIT_SECONDS,
    alone,
    assert_same_step,
    assert_same_steps,
    configured,
    kill_during_a_pass,
    other_ranks,
    random_samples,
    save,
    together,
)
from tests.support.training import series, train
from trainer.learner.offloading import offloaded_activations

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
needs_two_gpus = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")


@needs_cuda
async def test_offloading_activations_changes_no_gradient(tiny_model, tmp_path):
    settings = {"steps": 1, "max_staleness": 0}
    kept = await train(tiny_model, tmp_path / "kept", **settings)
    offloaded = await train(tiny_model, tmp_path / "offloaded", offload_activations=True, **settings)
    assert kept.learner.models.policy.device.type == "cuda" and series(kept, "logprob_gap")[0] < 1e-3
    assert series(offloaded, "grad_norm") == pytest.approx(series(kept, "grad_norm"), rel=1e-4)


@needs_cuda
@pytest.mark.parametrize(("bfloat16", "nodes"), [(False, 333), (True, 333), (True, 1201)])
def test_offloading_frees_memory_and_gives_the_same_gradients(tmp_path, bfloat16, nodes):
    folder = save_tiny_model(tmp_path, hidden_size=256)  # Wide enough for FlexAttention.
    model = LanguageModel(load_module(folder, "tiny", "cuda"), "tiny", bfloat16=bfloat16)

    def measure(saving):
        before = torch.cuda.memory_allocated()
        with saving:
            loss = model.hidden([5 + n % 50 for n in range(nodes)], [Path(np.arange(nodes), 0)])[:, 0].sum()
        held = torch.cuda.memory_allocated() - before
        return held, torch.autograd.grad(loss, model.module.get_input_embeddings().weight)[0]

    measure(nullcontext())  # Kernels take their workspaces.
    (kept, expected), (left, found) = measure(nullcontext()), measure(offloaded_activations())
    assert (found - expected).norm() < 0.01 * expected.norm()
    assert left < kept / 2


@needs_cuda
@torch.no_grad()
def test_passes_without_gradients_agree_with_the_cpu_at_every_size(tiny_model):
    on_gpu, on_cpu = (
        LanguageModel(load_module(tiny_model, "tiny", kind), "tiny") for kind in ("cuda", "cpu")
    )
    for nodes in [*range(1, 135), 1025, 1089]:
        tokens, paths = [5 + n % 50 for n in range(nodes)], [Path(np.arange(nodes), 0)]
        found, expected = on_gpu.hidden(tokens, paths).cpu(), on_cpu.hidden(tokens, paths)
        assert torch.allclose(found, expected, atol=1e-3), nodes


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
async def test_offloading_without_a_gpu_is_refused_by_name(tiny_model, tmp_path):
    with pytest.raises(CoppiceError, match="offload_activations needs a CUDA device"):
        await train(tiny_model, tmp_path, offload_activations=True)


@needs_cuda
async def test_the_cpu_can_be_chosen_beside_a_gpu(tiny_model):
    async with alone(configured(tiny_model, {}, device="cpu")) as learner:
        assert learner.models.policy.device.type == "cpu"


@needs_cuda
async def test_more_processes_than_gpus_are_refused_by_name(tiny_model):
    config = configured(tiny_model, {"processes": torch.cuda.device_count() + 1}, device="cuda")
    with pytest.raises(CoppiceError, match=r"learner\.processes: .* need a GPU each"):
        async with together(config):
            pass


@needs_two_gpus
@pytest.mark.parametrize("settings", [{"loss": GSPO, "gradient_checkpointing": True}, LORA_WITH_KL])
@pytest.mark.parametrize("learner", [DDP, FSDP])
async def test_two_gpus_give_the_gradients_of_one_and_resume_on_one(tiny_model, tmp_path, learner, settings):
    config = configured(tiny_model, learner, device="cuda", **settings)
    async with alone(config) as one, together(config) as two:
        assert {each.device for each in two.parameters} == {torch.device("cuda", 0)}
        await assert_same_steps(two, one, tolerance=1e-3)
        async with alone(config, await save(two, tmp_path / "saved")) as resumed:
            await assert_same_step(two, resumed, random_samples(5), tolerance=1e-3)


@needs_two_gpus
@pytest.mark.parametrize("learner", [DDP, FSDP])
async def test_a_killed_peer_leaves_no_gpu_waiting(tiny_model, learner):
    async with together(configured(tiny_model, learner, device="cuda")) as two:
        kill_during_a_pass(other_ranks()[1], two)
        with pytest.raises(CoppiceError, match="process 1 was killed"):
            await asyncio.wait_for(two.compute_gradients(random_samples(0)), WAIT_SECONDS)
        await asyncio.wait_for(on_device(torch.cuda.synchronize), WAIT_SECONDS)
