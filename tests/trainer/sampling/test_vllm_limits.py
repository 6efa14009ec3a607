"""Where vLLM would sample from other weights or positions than the learner's, on a GPU that is made up."""

import json
from types import SimpleNamespace

import pytest

from rollouts import CoppiceError
from rollouts.schema import parse
from tests.support.families import LONG_ROPE, family_config
from trainer.config import EvaluationConfig, RunConfig
from trainer.sampling import engine_choice
from trainer.sampling.engine_choice import choose_engine
from trainer.sampling.vllm_limits import adapted

PHI = {
    "rope_parameters": {**LONG_ROPE, "original_max_position_embeddings": 128},
    "original_max_position_embeddings": 128,
}


@pytest.fixture(autouse=True)
def gpu(monkeypatch):
    monkeypatch.setattr(engine_choice, "visible_gpus", lambda: {"0": 80 * 2**30})
    monkeypatch.setattr("torch.cuda.get_device_properties", lambda _: SimpleNamespace(major=9))
    monkeypatch.setenv("COPPICE_VLLM_PYTHON", "python")
    monkeypatch.setenv("CC", "sh")


def why_not(folder, family, overrides=None, *, kind=RunConfig, adapter=None, **settings):
    family_config(family, **overrides or {}).save_pretrained(folder)
    choice = choose_engine(parse(kind, {"model": "m", **settings}), folder, learner_gpus=1, adapter=adapter)
    assert (choice.kind == "torch") == bool(choice.why)
    return choice.why


@pytest.mark.parametrize(
    ("reason", "family", "overrides", "settings", "cure"),
    [
        ("nf4", "qwen3", {}, {"lora": {}, "base_weights": "nf4"}, {"lora": None, "loss": {"kl_beta": 0.1}}),
        ("only 16 bits", "qwen3", {}, {"lora": {}, "engine": {"vllm": {"dtype": "float32"}}}, {"lora": None}),
        (
            "context_length to 128",
            "phi",
            PHI,
            {"sampling": {"max_tokens": 8}},
            {"engine": {"context_length": 128}},
        ),
        ("old experts", "gpt_oss", {}, {}, {"lora": {}}),
        ("Take lm_head out", "qwen3", {}, {"lora": {"target_modules": ["lm_head"]}}, {"lora": {}}),
        (
            "Take conv1d out",
            "qwen3_5",
            {},
            {"lora": {"target_modules": ["out_proj", "conv1d"]}},
            {"lora": {"target_modules": ["out_proj", "embed_tokens"]}},
        ),
    ],
)
def test_auto_passes_vllm_by_until_the_cause_is_gone(tmp_path, reason, family, overrides, settings, cure):
    assert reason in why_not(tmp_path, family, overrides, **settings)
    assert why_not(tmp_path, family, overrides, **settings | cure) is None


def test_float32_under_lora_is_refused_where_vllm_is_asked_for(tmp_path):
    engine = {"kind": "vllm", "vllm": {"dtype": "float32"}}
    with pytest.raises(CoppiceError, match="take only 16 bits"):
        why_not(tmp_path, "qwen3", lora={}, engine=engine)
    assert why_not(tmp_path, "qwen3", lora={}, engine=engine, device="cpu") is None


def test_a_quantised_checkpoint_is_evaluated_as_it_is_but_not_trained_so(tmp_path):
    fp8 = {"quantization_config": {"quant_method": "fp8"}}
    assert "fp8 kernels" in why_not(tmp_path, "qwen3", fp8, lora={})
    assert why_not(tmp_path, "qwen3", fp8, kind=EvaluationConfig) is None


@pytest.mark.parametrize(
    ("reason", "saved", "settings"),
    [
        ("nf4", {}, {"base_weights": "nf4"}),
        ("use_dora", {"use_dora": True}, {}),
        ("alpha_pattern", {"alpha_pattern": {"q_proj": 64}}, {}),
        ("pissa", {"init_lora_weights": "pissa"}, {}),
    ],
)
def test_an_adapter_that_is_evaluated_has_its_own_limits(tmp_path, reason, saved, settings):
    (adapter := tmp_path / "adapter").mkdir()
    (adapter / "adapter_config.json").write_text(json.dumps({"r": 4, **saved}))
    assert reason in why_not(tmp_path, "qwen3", kind=EvaluationConfig, adapter=adapter, **settings)


def test_a_missing_compiler_is_named(tmp_path, monkeypatch):
    monkeypatch.setenv("CC", str(tmp_path / "absent"))
    assert "C compiler" in why_not(tmp_path, "qwen3")


def test_the_server_prepares_no_experts_head_or_tower(tmp_path):
    family_config("qwen3_moe").save_pretrained(tmp_path)
    config = parse(RunConfig, {"model": "m", "lora": {"rank": 4}})
    assert adapted(config, tmp_path, None) == (4, ["k_proj", "o_proj", "q_proj", "v_proj"])
