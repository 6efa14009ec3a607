"""The choice of an engine and the split of a GPU, with the shapes of real models and GPUs that are made up."""

from types import SimpleNamespace

import pytest
import torch
from transformers import AutoConfig

from rollouts import CoppiceError
from rollouts.schema import parse
from tests.support.vllm_runs import WeightSync
from trainer.config import EvaluationConfig, RunConfig
from trainer.sampling import engine_choice
from trainer.sampling.engine_choice import Choice, choose_engine
from trainer.sampling.memory_split import GIB, learner_needs, server_needs, split_memory
from trainer.sampling.model_shape import read_shape

QWEN3 = {"vocab_size": 151_936, "head_dim": 128, "num_key_value_heads": 8, "max_position_embeddings": 40_960}
SIZES = {
    "0.6B": (1024, 3072, 28, 16, True),
    "4B": (2560, 9728, 36, 32, True),
    "8B": (4096, 12_288, 36, 32, False),
}
TORCH = Choice("torch", [], None, None)


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    names = (
        "hidden_size",
        "intermediate_size",
        "num_hidden_layers",
        "num_attention_heads",
        "tie_word_embeddings",
    )
    folders = {size: tmp_path_factory.mktemp("qwen") for size in SIZES}
    for size, values in SIZES.items():
        shape = dict(zip(names, values, strict=True))
        AutoConfig.for_model("qwen3", **QWEN3, **shape).save_pretrained(folders[size])
    return folders


@pytest.fixture
def machine(monkeypatch):
    def with_gpus(*sizes, visible="", installed=True):
        cards = [SimpleNamespace(total_memory=size * GIB) for size in sizes]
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


def test_shapes_are_those_of_the_loaded_model(qwen, tiny_model):
    assert [round(read_shape(qwen[size]).parameters / 1e9, 1) for size in SIZES] == [0.6, 4.0, 8.2]
    shape, adapted = read_shape(tiny_model), WeightSync(tiny_model, None, lora_rank=3).module
    assert adapted.get_nb_trainable_parameters() == (
        3 * shape.linear_widths,
        shape.parameters + 3 * shape.linear_widths,
    )


def test_the_learner_is_counted_by_what_the_run_keeps(qwen):
    model, teacher = read_shape(qwen["0.6B"]), read_shape(qwen["4B"])
    full, lora = (learner_needs(run(loss={"kl_beta": 0.1}, lora=lora), model, teacher) for lora in (None, {}))
    assert (
        sum(full[name] for name in ("weights", "gradients", "optimizer", "frozen copy"))
        == 20 * model.parameters
    )
    assert full["teacher"] == lora["teacher"] == 4 * teacher.parameters
    assert "frozen copy" not in lora and lora["optimizer"] < full["optimizer"] / 50
    assert learner_needs(run(token_budget=4096), model)["activations"] == 2 * full["activations"]
    assert learner_needs(run(max_trace_tokens=8192), model)["activations"] == 4 * full["activations"]
    assert learner_needs(run(gradient_checkpointing=True), model)["activations"] < full["activations"] / 8


def test_the_server_needs_a_cache_for_one_context(qwen):
    model, per_token = read_shape(qwen["8B"]), 2 * 36 * 8 * 128 * 2
    assert server_needs(run(), model)["cache for 40,960 tokens"] == 40_960 * per_token
    engine = {"context_length": 4096, "vllm": {"kv_cache_dtype": "fp8", "tensor_parallel": 2}}
    halved = server_needs(run(engine=engine), model)
    assert (halved["cache for 4,096 tokens"], halved["weights"]) == (1024 * per_token, model.parameters)


@pytest.mark.parametrize(
    ("learner", "given", "share", "fits"),
    [
        (30, None, 0.62, True),
        (1, None, 0.9, True),
        (65, None, 0.18, False),
        (99, None, 0, False),
        (30, 0.5, 0.5, True),
        (30, 0.7, 0.7, False),
        (30, 0.2, 0.2, False),
    ],
)
def test_the_server_gets_what_the_learner_leaves(learner, given, share, fits):
    split = split_memory(80 * GIB, {"all": learner * GIB}, {"all": 20 * GIB}, given)
    assert (split.share, split.fits) == (share, fits)


@pytest.mark.parametrize(
    ("size", "gpu", "settings", "kind"),
    [
        ("0.6B", 80, {}, "vllm"),
        ("0.6B", 24, {"gradient_checkpointing": True, "engine": {"context_length": 4096}}, "vllm"),
        ("0.6B", 16, {}, "torch"),
        ("4B", 80, {}, "torch"),
        ("4B", 80, {"lora": {}}, "vllm"),
        ("8B", 80, {"lora": {}}, "torch"),
        ("8B", 80, {"lora": {}, "gradient_checkpointing": True}, "vllm"),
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
    assert choose(qwen["0.6B"]).memory_share - distilling.memory_share == pytest.approx(0.21, abs=0.015)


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
