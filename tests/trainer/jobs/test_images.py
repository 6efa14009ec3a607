"""Whole jobs on a dataset with images."""

import json

import pytest
import torch
from safetensors.torch import load_file

from rollouts.collection.mixture import Source
from rollouts.prompts.tasks import Tasks
from rollouts.schema import parse
from tests.support.families import load_plain
from tests.support.training import environment, series, train
from tests.support.vision import noise_image, own_inputs, own_logprobs, own_processor, save_vision_model
from trainer.config import EvaluationConfig
from trainer.jobs.evaluation import run_evaluation
from trainer.jobs.serving import open_served
from trainer.store.memory import MemoryStore

IMAGES = [noise_image(seed) for seed in range(4)]
WHOLE = {"do_image_splitting": False}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_vision_model(tmp_path_factory.mktemp("idefics3"))


def sources():
    spec = environment(prompt={"images": ["image"], "user": "name a colour", "assistant": "{{ word }}"})
    rows = [
        {"image": image.url, "word": word} for image, word in zip(IMAGES, ["red", "blue"] * 2, strict=True)
    ]
    return [Source("colours", spec, Tasks("colours", rows, spec), Tasks("held out", rows[:3], spec))]


@pytest.mark.parametrize("lora", [None, pytest.param({"rank": 2}, marks=pytest.mark.full)])
async def test_a_run_encodes_each_image_once_and_its_checkpoint_sees_as_it_did(model, tmp_path, lora):
    run = await train(model, tmp_path, sources(), steps=4, max_staleness=0, processor_kwargs=WHOLE, lora=lora)
    assert sum(series(run, "images_encoded")) == len(IMAGES) and max(series(run, "logprob_gap")) < 1e-4
    checkpoint = run.store.checkpoints[4]
    config = parse(
        EvaluationConfig,
        {
            "model": str(model),
            "processor_kwargs": WHOLE,
            "eval": {"max_tokens": 6},
            "engine": {"kind": "torch"},
        },
    )
    await run_evaluation(config, sources(), store := MemoryStore(), checkpoint)
    during, after = (
        [group.rollouts[0].calls[0] for group in each.evaluations[-1].groups] for each in (run.store, store)
    )
    assert [call.ids for call in after] == [call.ids for call in during]

    async with open_served(config, checkpoint) as served:
        (image,) = after[0].images.values()
        content = [
            {"type": "image_url", "image_url": {"url": image.url}},
            {"type": "text", "text": "name a colour"},
        ]
        body = {
            "model": "x",
            "messages": [{"role": "user", "content": content}],
            "temperature": 0,
            "max_tokens": 6,
        }
        answer = json.loads((await served.answer("chat/completions", body)).text)
    assert answer["choices"][0]["message"]["content"] == after[0].messages[-1]["content"]

    if not lora:
        before, trained = (load_file(each / "model.safetensors") for each in (model, checkpoint))
        changed = [name for name in before if not torch.equal(before[name], trained[name])]
        assert changed and not any("vision" in name or "connector" in name for name in changed)


async def test_sft_has_the_loss_of_dense_rows(model, tmp_path):
    run = await train(model, tmp_path, sources(), steps=1, groups_per_step=4, loss={"name": "sft"})
    (step,), module, processor = run.store.steps, load_plain(model), own_processor(model)
    logprobs = []
    for group in step.groups:
        inputs = own_inputs(processor, [{"role": "user", "content": [IMAGES[group.task], "name a colour"]}])
        reply = processor.tokenizer.encode(f" {['red', 'blue'][group.task % 2]}<end_of_utterance>")
        logprobs.append(own_logprobs(module, inputs, reply))
    assert step.metrics["loss"] == pytest.approx(-torch.cat(logprobs).mean().item(), abs=1e-4)
