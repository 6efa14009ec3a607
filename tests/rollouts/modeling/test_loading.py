"""Narrow weights, adapters as models, and the checkpoints that are refused."""

import json

import bitsandbytes
import numpy as np
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from rollouts import CoppiceError
from rollouts.modeling import linear
from rollouts.modeling.adapters import lora_targets
from rollouts.modeling.attention import Path
from rollouts.modeling.language_model import LanguageModel
from rollouts.modeling.loading import load_module, trainable_folder
from rollouts.modeling.placement import Shard
from rollouts.modeling.tree import Tree
from tests.support.families import FAMILIES, family_config, load_plain, save_family
from tests.support.models import save_tiny_model

IDS = list(range(3, 23))


def ours(folder, base_weights="float32"):
    return torch.tensor(LanguageModel(load_module(folder, "m", "cpu", base_weights), "m").exact_logprobs(IDS))


@torch.no_grad()
def theirs(module):
    return module(torch.tensor([IDS[:-1]])).logits[0].log_softmax(-1)[range(len(IDS) - 1), IDS[1:]]


def rounded(folder, base_weights):
    """In float32, with the values that bitsandbytes' own functions give."""
    module = load_plain(folder)
    for name, each in module.named_parameters():
        each.data = each.data.bfloat16()
        is_block_matrix = ".layers." in name and "vis" not in name and each.ndim > 1 and "conv1d" not in name
        if base_weights == "nf4" and is_block_matrix and each.shape[-2] >= 64 and each.shape[-1] % 64 == 0:
            codes, state = bitsandbytes.functional.quantize_4bit(each.data.float(), quant_type="nf4")
            each.data = bitsandbytes.functional.dequantize_4bit(codes, state)
        each.data = each.data.float()
    return module


def adapted(module, folder, **settings):
    """Saves a random adapter with peft, and gives the model with it."""
    adapter = peft.get_peft_model(module, peft.LoraConfig(r=2, init_lora_weights=False, **settings))
    adapter.save_pretrained(folder)
    return adapter


@pytest.mark.parametrize("base_weights", ["bfloat16", "nf4"])
@pytest.mark.parametrize("family", ["qwen3_5_moe", "gemma4", "gpt_oss"])
def test_narrow_weights_compute_as_their_values_do_in_float32(family, base_weights, tmp_path):
    folder = save_family(tmp_path, family)
    torch.testing.assert_close(
        ours(folder, base_weights), theirs(rounded(folder, base_weights)), atol=1e-4, rtol=0
    )
    size, whole = (
        sum(each.nbytes for each in load_module(folder, "m", "cpu", held).parameters())
        for held in (base_weights, "float32")
    )
    assert size < {"bfloat16": 0.52, "nf4": 0.32}[base_weights] * whole


@pytest.mark.parametrize("base_weights", ["bfloat16", "nf4"])
def test_the_backward_pass_is_right_and_keeps_no_wide_copy(base_weights, tmp_path, monkeypatch):
    monkeypatch.setitem(linear.WIDENED_AT_ONCE, "cpu", 5000)
    folder, kept = save_family(tmp_path, "qwen3_moe"), []
    narrow = LanguageModel(load_module(folder, "m", "cpu", base_weights).requires_grad_(False), "m").module
    plain, vectors = rounded(folder, base_weights), torch.randn(1, 1, 128, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda each: kept.append(each) or each, lambda each: each):
        output = narrow(inputs_embeds=vectors, tree=Tree([Path(np.arange(1), 0)], vectors.device)).logits
    found, expected = (
        torch.autograd.grad(each.sin().sum(), vectors)
        for each in (output, plain(inputs_embeds=vectors).logits)
    )
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-4)
    assert max(each.numel() for each in kept if each.dtype == torch.float32) < 64 * 128


def test_experts_compute_in_the_runs_precision(tmp_path):
    model, seen = (
        LanguageModel(load_module(save_family(tmp_path, "qwen3_moe"), "m"), "m", bfloat16=True),
        set(),
    )
    model.layers[0].mlp.experts.act_fn.register_forward_hook(lambda _, inputs, __: seen.add(inputs[0].dtype))
    model.hidden(IDS, [Path(np.arange(len(IDS)), 0)]).sum().backward()
    assert seen == {torch.bfloat16} and model.layers[0].mlp.experts.down_proj.grad.dtype == torch.float32


def test_a_rank_keeps_only_its_rows_of_the_layers(tmp_path):
    folder = save_family(tmp_path, "qwen3_moe")

    def held(module):
        own = [rows for each in module.modules() for _, rows in vars(each).get("own_rows", {}).values()]
        return sum(each.untyped_storage().nbytes() for each in [*module.model.layers.parameters(), *own])

    assert held(load_module(folder, "m", shard=Shard(1, 4))) < 0.26 * held(load_module(folder, "m"))


@pytest.mark.parametrize(
    "made_on", [load_plain, AutoModelForCausalLM.from_pretrained], ids=["multimodal", "text"]
)
@pytest.mark.parametrize("base_weights", ["float32", "bfloat16"])
def test_an_adapter_of_either_class_gives_its_logprobs(made_on, base_weights, tmp_path):
    load_plain(save_family(base := tmp_path / "base", "qwen3_5")).bfloat16().float().save_pretrained(base)
    expected = theirs(adapted(made_on(base), tmp_path / "adapter", target_modules=["q_proj", "in_proj_qkv"]))
    assert (expected - ours(base)).abs().max() > 0.01
    torch.testing.assert_close(ours(tmp_path / "adapter", base_weights), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("base_weights", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3", {"target_modules": ["q_proj", "lm_head"]}),
        ("gemma3", {"target_modules": ["embed_tokens"]}),
        ("qwen3_5", {"target_modules": ["q_proj"], "alpha_pattern": {"model.layers.1.self_attn.q_proj": 64}}),
    ],
    ids=["tied head", "tied embedding", "scale by name"],
)
def test_an_unusual_adapter_gives_its_logprobs(family, settings, base_weights, tmp_path):
    base = save_family(tmp_path / "base", family, tie_word_embeddings=family != "qwen3_5")
    load_plain(base).bfloat16().float().save_pretrained(base)
    expected = theirs(adapted(AutoModelForCausalLM.from_pretrained(base), tmp_path / "adapter", **settings))
    torch.testing.assert_close(ours(tmp_path / "adapter", base_weights), expected, atol=1e-3, rtol=0)


def test_an_adapter_for_only_some_tokens_is_refused(tiny_model, tmp_path):
    settings = {"target_modules": ["q_proj"], "alora_invocation_tokens": [15], "task_type": "CAUSAL_LM"}
    adapted(load_plain(tiny_model), tmp_path, **settings)
    with pytest.raises(CoppiceError, match="has alora_invocation_tokens"):
        load_module(tmp_path, "m", "cpu", "bfloat16")


@pytest.mark.parametrize("base_weights", ["float32", "bfloat16", "nf4"])
@pytest.mark.parametrize("dora", [False, True])
def test_adapters_on_adapters_sit_on_the_values_that_they_were_trained_on(base_weights, dora, tmp_path):
    base = save_family(tmp_path / "base", "llama3")
    first = adapted(rounded(base, "nf4"), tmp_path / "first", target_modules=["q_proj"]).merge_and_unload()
    (tmp_path / "first" / "coppice.json").write_text('{"base_weights": "nf4"}')
    first.name_or_path = str(tmp_path / "first")
    second = adapted(first, tmp_path / "second", target_modules=["q_proj", "up_proj"], use_dora=dora)
    torch.testing.assert_close(ours(tmp_path / "second", base_weights), theirs(second), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "spoil", [lambda key: key.replace("layers.1", "layers.7"), lambda key: f"other.{key}"]
)
def test_an_adapter_that_fits_only_in_part_is_refused(spoil, tiny_model, tmp_path):
    adapted(load_plain(tiny_model), tmp_path, target_modules=["q_proj"])
    file = tmp_path / "adapter_model.safetensors"
    save_file({spoil(key): each.clone() for key, each in load_file(file).items()}, file)
    with pytest.raises(CoppiceError, match="does not fit its base model"):
        load_module(tmp_path, "m")


def test_lora_leaves_towers_and_routed_experts_alone(tmp_path):
    module = load_module(save_family(tmp_path, "qwen3_5_moe"), "m")
    targets = lora_targets(module, "m")
    assert all(name.startswith("model.language_model.layers.") for name in targets)
    assert {name.rpartition(".")[2] for name in targets} >= {"q_proj", "in_proj_qkv", "out_proj", "up_proj"}
    adapter = peft.get_peft_model(module, peft.LoraConfig(r=2, target_modules=targets))
    assert {
        name.partition(".lora_")[0] for name, each in module.named_parameters() if each.requires_grad
    } == set(targets)
    assert not adapter.peft_config["default"].target_parameters


@pytest.mark.parametrize("base_weights", ["float32", "nf4"])
def test_mxfp4_is_dequantised(base_weights, tmp_path):
    tensors = {
        key: each.clone()
        for key, each in load_file(save_family(tmp_path / "plain", "gpt_oss") / "model.safetensors").items()
    }
    packed, values = dict(tensors), torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    for key in [key for key in tensors if key.endswith(("gate_up_proj", "down_proj"))]:
        codes = torch.randint(16, tensors[key].mT.shape, dtype=torch.uint8)
        tensors[key] = (torch.cat([values, -values])[codes.long()] / 32).mT.contiguous()
        packed[f"{key}_blocks"] = (codes[..., ::2] | codes[..., 1::2] << 4).unflatten(-1, (-1, 16))
        packed[f"{key}_scales"] = torch.full(packed[f"{key}_blocks"].shape[:-1], 127 - 5, dtype=torch.uint8)
        del packed[key]
    save_file(tensors, tmp_path / "plain" / "model.safetensors")
    family_config(
        "gpt_oss", len(tensors["lm_head.weight"]), quantization_config={"quant_method": "mxfp4"}
    ).save_pretrained(tmp_path)
    save_file(packed, tmp_path / "model.safetensors")
    torch.testing.assert_close(
        ours(tmp_path, base_weights), ours(tmp_path / "plain", base_weights), atol=1e-4, rtol=0
    )


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"quantization_config": {"quant_method": "awq"}}, "'org/model' is quantised with awq"),
        ({"quantization_config": {"quant_method": "gptq", "bits": 4}}, "is quantised with gptq"),
        ({"quantization_config": {"load_in_4bit": True}}, "is quantised with bitsandbytes"),
        (AutoConfig.for_model("t5").to_dict(), "of the family t5, which is no causal"),
        (AutoConfig.for_model("bert").to_dict(), "of the family bert"),
        (AutoConfig.for_model("vit").to_dict(), "of the family vit"),
        ({"model_type": "unheard_of"}, "(?s)'org/model' could not be read.*unheard_of"),
    ],
)
def test_a_model_that_cannot_train_is_refused_before_its_weights_are_fetched(
    config, cause, tmp_path, monkeypatch
):
    file, fetched = save_tiny_model(tmp_path) / "config.json", []
    file.write_text(json.dumps(config if "model_type" in config else json.loads(file.read_text()) | config))

    def download(name, allow_patterns, **_):
        fetched.extend(allow_patterns)
        return tmp_path

    monkeypatch.setattr("rollouts.modeling.files.snapshot_download", download)
    with pytest.raises(CoppiceError, match=cause):
        trainable_folder("org/model")
    assert fetched and "*.safetensors" not in fetched


@pytest.mark.parametrize("family", FAMILIES)
def test_lora_computes_in_a_gpus_default_formats(family, tmp_path):
    module = load_module(save_family(tmp_path, family), "m", "cpu", "bfloat16")
    model = LanguageModel(module, "m", bfloat16=True)
    peft.get_peft_model(module, peft.LoraConfig(r=2, target_modules=lora_targets(module, "m")))
    logits = model.logits(model.hidden(IDS[:-1], [Path(np.arange(len(IDS) - 1), 0)]))
    found = logits.log_softmax(-1)[range(len(logits)), IDS[1:]]
    found.sum().backward()
    assert 0 < (found - torch.tensor(model.exact_logprobs(IDS))).abs().mean() < 0.05
    gradients = [each.grad for name, each in module.named_parameters() if "lora_B" in name]
    assert all(each.dtype == torch.float32 and each.isfinite().all() and each.any() for each in gradients)
