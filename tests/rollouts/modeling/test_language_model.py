import pytest
import torch
from safetensors.torch import load_file, save_file

from rollouts import CoppiceError
from rollouts.modeling.files import model_folder
from rollouts.modeling.fused import fuse_layers
from rollouts.modeling.language_model import LanguageModel
from rollouts.modeling.linear import linear
from rollouts.modeling.loading import load_module, load_tokenizer
from tests.support.models import ARCHITECTURES, save_tiny_model


@pytest.mark.parametrize("shape", [(1, 16), (1, 37, 16), (3, 5, 16)])
@pytest.mark.parametrize("with_bias", [True, False])
def test_the_fast_linear_layer_is_a_linear_layer(shape, with_bias):
    torch.manual_seed(0)
    inputs = [torch.randn(size, requires_grad=True) for size in (shape, (24, 16), (24,))][: 2 + with_bias]
    direction = torch.randn(*shape[:-1], 24)
    found, expected = linear(*inputs), torch.nn.functional.linear(*inputs)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(
        torch.autograd.grad(found, inputs, direction), torch.autograd.grad(expected, inputs, direction)
    )


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_fused_layers_give_the_same_outputs_and_gradients(architecture, tmp_path):
    module = load_module(save_tiny_model(tmp_path, architecture), "tiny")
    for parameter in module.parameters():
        if parameter.ndim == 1:  # A norm's weights begin as all ones.
            parameter.data += torch.randn_like(parameter) / 4

    def results():
        logits = module(torch.arange(3, 15).view(2, 6), use_cache=False).logits
        return logits, torch.autograd.grad(logits.sin().mean(), list(module.parameters()))

    expected = results()
    fuse_layers(module)
    torch.testing.assert_close(results(), expected, rtol=1e-3, atol=1e-4)
    fused = sum("forward" in vars(layer) for layer in module.modules())
    if architecture in ("llama", "gpt2", "gemma2"):  # Gemma's norms and gates are of other kinds.
        assert fused == (7 if architecture == "llama" else 0)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_only_models_that_cannot_take_a_tree_fall_back(architecture, tmp_path):
    model = LanguageModel(load_module(save_tiny_model(tmp_path, architecture), "tiny"), "tiny")
    reasons = {
        "bloom": "a branch gives other results than its own row",
        "mamba": "its recurrent layers are of another kind than the gated delta rule",
        "llama4_text": "it has layers of the kind chunked_attention",
    }
    assert model.why_no_trees == reasons.get(architecture)
    assert model.takes_padding == (architecture == "bloom")


def test_a_layer_that_mixes_neighbours_unannounced_is_caught(tiny_model):
    module = load_module(tiny_model, "tiny")
    module.model.layers[0].mlp.register_forward_hook(lambda _, __, output: output.cumsum(1))
    assert "other results" in LanguageModel(module, "tiny").why_no_trees


@pytest.mark.parametrize("name", ["/no/such/folder", "./nowhere", "not a name"])
def test_an_unknown_model_is_named(name):
    with pytest.raises(CoppiceError, match=f"Model '{name}'"):
        model_folder(name)


def test_a_folder_without_all_of_a_model_is_refused(tmp_path):
    with pytest.raises(CoppiceError, match=r"no config\.json"):
        model_folder(str(tmp_path))
    weights = save_tiny_model(tmp_path) / "model.safetensors"
    save_file(
        {name: tensor for name, tensor in load_file(weights).items() if name != "model.norm.weight"}, weights
    )
    with pytest.raises(CoppiceError, match=r"lacks weights, such as model\.norm\.weight"):
        load_module(tmp_path, "tiny")


def test_a_model_that_magnifies_rounding_keeps_its_trees_and_a_leak_is_still_caught(tiny_model):
    def touchy(leak):
        module = load_module(tiny_model, "tiny")
        module.model.layers[0].register_forward_hook(lambda _, __, output: output + (1e4 * output).sin() / 2)
        module.model.layers[1].mlp.register_forward_hook(
            lambda _, __, output: output + leak * output.cumsum(1)
        )
        return module

    row = torch.tensor([[5, 9, 14, 7, 11, 20]])
    own, wide = (each(row).logits.log_softmax(-1) for each in (touchy(0), touchy(0).double()))
    assert (own - wide).abs().max() > 2e-3
    assert LanguageModel(touchy(0), "tiny").why_no_trees is None
    assert "other results" in LanguageModel(touchy(1), "tiny").why_no_trees


@pytest.mark.full
def test_smollm2_keeps_its_trees_after_supervised_steps():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    module, tokenizer = load_module(folder := model_folder(name), name), load_tokenizer(folder, name)
    optimizer = torch.optim.AdamW(module.parameters(), 1e-4, fused=True)
    for step in range(12):
        turns = [
            {"role": "user", "content": f"Row {step}?"},
            {"role": "assistant", "content": f"SELECT {step};"},
        ]
        ids = tokenizer.apply_chat_template(turns, return_tensors="pt", return_dict=True)["input_ids"]
        module(ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    assert LanguageModel(module, name).why_no_trees is None
