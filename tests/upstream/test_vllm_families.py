"""The real vLLM with multimodal classes and experts, where no service is needed."""

from dataclasses import replace

import pytest
from safetensors.torch import load_file, save_file

from rollouts.engines.vllm.launch import open_vllm
from rollouts.engines.weight_check import StaleWeights
from tests.support.families import save_family
from tests.support.training import series, train
from tests.support.vllm_runs import WeightSync, choose_vllm, request, serving
from tests.upstream.vllm import QUICK_START, WIDE_HEADS, vllm_test_python

pytestmark = [pytest.mark.full, pytest.mark.timeout(1500)]
EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 64}


@pytest.fixture(autouse=True)
def installed(monkeypatch):
    for name, value in {"COPPICE_VLLM_PYTHON": str(vllm_test_python()), **QUICK_START}.items():
        monkeypatch.setenv(name, value)


async def test_a_multimodal_class_with_experts_takes_all_weights_and_no_adapter_in_part(tmp_path):
    model = save_family(tmp_path / "model", "gemma4", **EXPERTS)
    adapting, learner = WeightSync(model, tmp_path, lora_rank=4), WeightSync(model, tmp_path)
    targets = adapting.module.peft_config["default"].target_modules
    layers = sorted({name.rpartition(".")[2] for name in targets})
    async with open_vllm(serving(model, lora_rank=4, lora_layers=layers)) as engine:
        await engine.load(adapting.step().publish())
        assert max(adapting.gaps(await engine.generate(request()))) < 1e-3
        for in_memory in (False, True):
            await engine.load(learner.step(0.005).publish(in_memory=in_memory))
            assert max(learner.gaps(await engine.generate(request()))) < 1e-3

        misnamed = adapting.step().publish()
        file = misnamed.folder / "adapter_model.safetensors"
        save_file(
            {key.replace("layers.3.", "layers.9."): each for key, each in load_file(file).items()}, file
        )
        with pytest.raises(
            StaleWeights, match=r"would ignore the adapter's weights .* such as \S+layers\.9\."
        ):
            await engine.load(replace(misnamed, canary=None))  # As in an evaluation, which has no learner.


async def test_auto_falls_back_where_the_cpu_build_cannot_run_qwen3_5(tmp_path, monkeypatch):
    choose_vllm(monkeypatch)
    model = save_family(tmp_path / "model", "qwen3_5", **WIDE_HEADS)
    run = await train(model, tmp_path, engine={"kind": "auto"}, lora={"rank": 8}, max_staleness=0)
    [notice] = run.store.notices
    assert "in place of vLLM" in notice and "CPU GDN attention requires BF16" in notice
    assert max(series(run, "logprob_gap")) < 1e-3
