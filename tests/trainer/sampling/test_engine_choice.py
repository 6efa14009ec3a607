"""The choice of an engine and the split of a GPU, with the shapes of real models and GPUs that are made up."""

from types import SimpleNamespace

import pytest
import torch
from transformers import AutoConfig

from rollouts import CoppiceError
from rollouts.schema import parse
from tests.support.real_shapes import real_config
from trainer.config import EvaluationConfig, RunConfig
from trainer.memory.needs import GIB
from trainer.sampling import engine_choice
from trainer.sampling.engine_choice import Choice, choose_engine

TORCH = Choice("torch", [], None, None)


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    folders = {size: tmp_path_factory.mktemp("qwen") for size in ("0.6B", "4B", "8B")}
    for size, folder in folders.items():
        real_config(f"Qwen3-{size}").save_pretrained(folder)
    return folders


@pytest.fixture
def machine(monkeypatch):
    def with_gpus(*sizes, visible="", installed=True, major=8):
        cards = [SimpleNamespace(total_memory=size * GIB, major=major) for size in sizes]
        monkeypatch.setattr(torch.cuda, "device_count", cards.__len__)
        monkeypatch.setattr(torch.cuda, "get_device_properties", cards.__getitem__)
        monkeypatch.setattr(engine_choice, "vllm_python", lambda: "python" if installed else None)
        monkeypatch.setattr(engine_choice, "has_c_compiler", bool)
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)

    return with_gpus


def run(**settings):
    return parse(RunConfig, {"model": "m", **settings})


def choose(folder, learner_gpus=1, **settings):
    return choose_engine(run(**settings), folder, learner_gpus=learner_gpus)


@pytest.mark.parametrize(
    ("size", "gpu", "settings", "kind"),
    [
        ("0.6B", 80, {}, "vllm"),
        ("0.6B", 24, {"gradient_checkpointing": True, "engine": {"context_length": 4096}}, "vllm"),
        ("0.6B", 16, {}, "torch"),
        ("4B", 80, {}, "torch"),
        ("4B", 80, {"lora": {}}, "vllm"),
        ("8B", 80, {"lora": {}}, "vllm"),
        ("8B", 80, {"lora": {}, "base_weights": "float32"}, "torch"),
        ("8B", 80, {"lora": {}, "base_weights": "float32", "gradient_checkpointing": True}, "vllm"),
    ],
)
def test_auto_shares_a_gpu_where_both_fit(qwen, machine, size, gpu, settings, kind):
    machine(gpu)
    choice = choose(qwen[size], **settings)
    assert choice.kind == kind
    if kind == "vllm":
        assert choice.gpus == ["0"] and 0.2 < choice.memory_share < 0.8 and choice.why is None
    else:
        assert f"does not fit beside the learner. The GPU has {gpu}.0 GiB" in choice.why


def test_an_explicit_vllm_that_does_not_fit_gives_figures_and_remedies(qwen, machine):
    machine(80)
    with pytest.raises(
        CoppiceError, match=r"optimizer 30\.0.*vLLM needs .*weights 7\.5.*set lora.*own_devices"
    ):
        choose(qwen["4B"], engine={"kind": "vllm"})


def test_a_teacher_takes_from_the_share(qwen, machine):
    machine(80)
    distilling = choose(qwen["0.6B"], loss={"name": "distill", "teacher": str(qwen["4B"])})
    taken = choose(qwen["0.6B"]).memory_share - distilling.memory_share
    assert taken == pytest.approx((7.5 + 1.1) / 80, abs=0.015)  # Its weights in bfloat16, and its logits.


def test_a_server_with_its_own_gpus_takes_those_after_the_learners(qwen, machine):
    machine(80, 80, 80, 80, visible="4,5,GPU-a, GPU-b")
    parallel = {"vllm": {"tensor_parallel": 2}}
    assert choose(qwen["8B"], 2, engine=parallel) == Choice("vllm", ["GPU-a", "GPU-b"], 0.9, None)
    assert choose(qwen["8B"], 0, engine=parallel).gpus == ["4", "5"]
    evaluation = parse(EvaluationConfig, {"model": "m"})
    assert choose_engine(evaluation, qwen["8B"], learner_gpus=0) == Choice("vllm", ["4"], 0.9, None)
    with pytest.raises(CoppiceError, match="needs 5 GPUs, 2 of them for the server alone, and has 4"):
        choose(qwen["8B"], 3, engine=parallel)


def test_a_cpu_takes_vllm_only_when_told_to(tiny_model, machine):
    machine()
    assert choose(tiny_model) == TORCH
    assert choose(tiny_model, engine={"kind": "vllm"}) == Choice("vllm", [], None, None)
    machine(80, installed=False)
    assert choose(tiny_model, device="cpu") == choose(tiny_model, engine={"kind": "torch"}) == TORCH
    assert choose(tiny_model, engine={"vllm": {"urls": ["http://sampler"]}}) == Choice("vllm", [], None, None)


@pytest.mark.parametrize(
    ("obstacle", "settings"),
    [
        ("coppice install-vllm", {}),
        ("is an adapter", {}),
        ("Lower lora.rank", {"lora": {"rank": 600}}),
        ("Change sampling.temperature", {"sampling": {"temperature": 3}}),
        ("Change eval.temperature", {"eval": {"temperature": 0.001}}),
    ],
)
def test_an_obstacle_is_a_notice_under_auto_and_otherwise_an_error(tmp_path, machine, obstacle, settings):
    machine(80, installed="install" not in obstacle)
    if "adapter" in obstacle:
        (tmp_path / "adapter_config.json").touch()
    else:
        AutoConfig.for_model("qwen3").save_pretrained(tmp_path)
    choice = choose(tmp_path, **settings)
    assert choice.kind == "torch" and obstacle in choice.why
    with pytest.raises(CoppiceError, match=obstacle):
        choose(tmp_path, engine={"kind": "vllm"}, **settings)


def test_a_gpu_without_bfloat16_leaves_room_for_a_learner_in_float32(qwen, machine):
    machine(80)
    in_float32 = choose(qwen["0.6B"], lora={}, precision="float32", base_weights="float32")
    assert choose(qwen["0.6B"], lora={}).memory_share > in_float32.memory_share
    machine(80, major=7)
    assert choose(qwen["0.6B"], lora={}) == in_float32
