"""The preflight, the memory plan, the choice of an engine and exports, for a run with images."""

import dataclasses

import peft
import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from rollouts.collection.mixture import Source
from rollouts.modeling.loading import load_module
from rollouts.prompts.tasks import Tasks
from rollouts.schema import parse
from tests.support.training import environment, train
from tests.support.vision import noise_image, own_inputs, own_logprobs, own_processor, save_vision_model
from trainer.config import RunConfig
from trainer.jobs.export import export_checkpoint
from trainer.jobs.export.processor import write_processor_kwargs
from trainer.memory.images import encoder_activations
from trainer.memory.needs import GIB, Device, Workload, learner_needs, server_needs
from trainer.memory.reading import read_shape
from trainer.preflight.run import preflight
from trainer.sampling.vllm_limits import obstacles

CAT = noise_image(0)
ASKED = [{"role": "user", "content": [CAT, "what"]}]
WHOLE = {"do_image_splitting": False}


def sources():
    spec = environment(prompt={"user": "what", "images": ["picture"]})
    return [
        Source("pictures", spec, Tasks("pictures", [{"picture": noise_image(n).url} for n in range(4)], spec))
    ]


@pytest.mark.full
async def test_the_preflight_counts_the_tokens_of_images(tmp_path):
    model = save_vision_model(tmp_path / "model")
    settings = {"model": str(model), "groups_per_step": 2, "group_size": 4, "sampling": {"max_tokens": 6}}
    checks = {each.name: each for each in await preflight(parse(RunConfig, settings), sources(), tmp_path)}
    ids = own_inputs(processor := own_processor(model), ASKED)["input_ids"][0].tolist()
    assert not [each for each in checks.values() if each.verdict == "failed"]
    assert f"Images take up to {ids.count(processor.image_token_id)} tokens" in checks["template"].summary
    assert "[4 image tokens]" in checks["template"].figures["prompt"]
    assert checks["memory"].figures["plan"]["prompt_tokens"] == len(ids)
    assert checks["logprobs"].figures["gap"] < 1e-4


@pytest.mark.full
async def test_transformers_alone_loads_an_export_and_sees_what_was_trained_on(tmp_path):
    model = save_vision_model(tmp_path / "model")
    settings = {"lora": {"rank": 2}, "train_vision_encoder": True, "processor_kwargs": WHOLE, "steps": 1}
    await train(model, tmp_path, sources(), **settings)
    checkpoint, inputs = tmp_path / "step-1", own_inputs(own_processor(model), ASKED, **WHOLE)
    expected = own_logprobs(load_module(checkpoint, "m"), inputs, [5, 6, 7])
    assert not torch.allclose(expected, own_logprobs(load_module(model, "m"), inputs, [5, 6, 7]), atol=1e-3)
    for merged in (True, False):
        exported = export_checkpoint(
            checkpoint, folder := tmp_path / str(merged), merged=merged, processor_kwargs=WHOLE
        )
        assert exported.takes_images and not exported.processor_kwargs
        loaded = AutoModelForImageTextToText.from_pretrained(folder if merged else model)
        loaded = loaded if merged else peft.PeftModel.from_pretrained(loaded, folder)
        found = own_logprobs(loaded, own_inputs(AutoProcessor.from_pretrained(folder), ASKED), [5, 6, 7])
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    [reason] = obstacles(parse(RunConfig, {"model": "m"}), model, checkpoint, on_gpu=True)
    assert "no adapters for the vision encoder" in reason


@pytest.mark.parametrize(
    ("family", "kwargs", "is_stored"),
    [
        ("qwen2_5_vl", {"size": {"shortest_edge": 64, "longest_edge": 256}}, True),
        ("gemma3", {"do_pan_and_scan": True}, False),
    ],
)
def test_an_export_says_which_options_its_files_cannot_hold(tmp_path, family, kwargs, is_stored):
    base, folder = (save_vision_model(tmp_path / name, family) for name in "ab")
    assert write_processor_kwargs(base, folder, "m", kwargs) == ({} if is_stored else kwargs)


@pytest.mark.parametrize("family", ["idefics3", "gemma3", "qwen3_vl"])
def test_the_plan_covers_what_a_trained_encoder_keeps(tmp_path, family):
    folder = save_vision_model(tmp_path, family)
    shape, module, kept = read_shape(folder), load_module(folder, "m"), {}
    inputs = own_inputs(own_processor(folder), ASKED)
    tokens = int((inputs["input_ids"] == module.config.image_token_id).sum())
    weights = {each.data_ptr() for each in module.parameters()}

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda each: each):
        pixels = {name: each for name, each in inputs.items() if name.startswith(("pixel", "image"))}
        features = module.model.get_image_features(**pixels)
    measured = sum(size for place, size in kept.items() if place not in weights)
    assert features and 0.7 < encoder_activations(shape.encoder, tokens, 4) / measured < 1.5

    text, trained = (parse(RunConfig, {"model": "m", "train_vision_encoder": each}) for each in (False, True))
    cpu = Device("cpu", GIB)
    before, after = (learner_needs(each, shape, cpu) for each in (text, trained))
    assert after["gradients"] - before["gradients"] == 4 * shape.towers.count
    assert after.keys() - before.keys() == {"image features", "vision encoder's activations"}
    deep = dataclasses.replace(shape, encoder=dataclasses.replace(shape.encoder, layers=24))
    whole, recomputed = (
        learner_needs(each, deep, cpu)["vision encoder's activations"]
        for each in (trained, trained.model_copy(update={"gradient_checkpointing": True}))
    )
    assert recomputed < whole / 4
    assert "vision encoder" in server_needs(text, shape, cpu, Workload(image_tokens=9)).keys() - server_needs(
        text, shape, cpu
    )
    assert bool(list(obstacles(text, folder, None, on_gpu=False, images=True))) == (family == "gemma3")
