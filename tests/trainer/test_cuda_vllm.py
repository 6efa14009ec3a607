"""These need only `trainer` and `rollouts`, and are skipped without a GPU and vLLM."""

import asyncio
from dataclasses import replace

import pytest
import torch

from rollouts.engines.vllm.install import vllm_python
from rollouts.engines.vllm.launch import open_vllm
from rollouts.engines.weight_check import ROUNDING, StaleWeights
from rollouts.schema import parse
from tests.support.models import save_tiny_model
from tests.support.vllm_runs import WeightSync, request, serving
from trainer.config import RunConfig
from trainer.sampling.engine_choice import choose_engine

pytestmark = [
    pytest.mark.skipif(not (torch.cuda.is_available() and vllm_python()), reason="needs CUDA and vLLM"),
    pytest.mark.timeout(1800),
]


@pytest.mark.parametrize(
    ("gpus", "lora_rank", "vllm"),
    [
        pytest.param(1, 8, {}, id="adapter"),
        pytest.param(1, None, {}, id="folder"),
        pytest.param(2, None, {"own_devices": True, "weight_transfer": "nccl"}, id="nccl"),
        pytest.param(3, None, {"tensor_parallel": 2, "weight_transfer": "nccl"}, id="nccl-to-two"),
    ],
)
async def test_the_server_follows_a_learner_on_a_gpu(tmp_path, gpus, lora_rank, vllm):
    if torch.cuda.device_count() < gpus:
        pytest.skip(f"needs {gpus} GPUs")
    model = save_tiny_model(
        tmp_path / "model", hidden_size=256, intermediate_size=256, initializer_range=0.05
    )
    settings = {"model": str(model), "engine": {"vllm": vllm}, "lora": lora_rank and {"rank": lora_rank}}
    choice = choose_engine(parse(RunConfig, settings), model, learner_gpus=1)
    assert choice.kind == "vllm" and len(choice.gpus) == max(1, gpus - 1)
    learner = WeightSync(model, tmp_path, lora_rank=lora_rank, device="cuda")
    asked = serving(model, vllm=vllm, lora_rank=lora_rank, gpus=choice.gpus, memory_share=choice.memory_share)
    async with open_vllm(asked) as engine:
        assert engine.dtype == "bfloat16"
        for _ in range(3):
            flying = asyncio.create_task(engine.generate(request(max_tokens=1500)))
            await engine.load(weights := learner.step().publish(torch.bfloat16, in_memory=gpus > 1))
            call = await engine.generate(request(max_tokens=64))
            assert sum(learner.gaps(call)) / 64 < ROUNDING["bfloat16"] / 4
            assert set(call.versions) == {learner.version} and len((await flying).output_ids) == 1500
        promised = learner.step(0.1).publish(torch.bfloat16)
        with pytest.raises(StaleWeights):
            await engine.load(replace(weights, version=4, name=promised.name, canary=promised.canary))
