"""The real vLLM with images, against transformers' own processor and dense rows."""

import asyncio
from dataclasses import replace

import pytest
import torch

from rollouts.engines.base import Sampling
from rollouts.engines.vllm.launch import open_vllm
from rollouts.modeling.loading import chat_format, load_processor
from rollouts.policy import Policy, Sampler, exchanges_of
from tests.support.training import series, train
from tests.support.vision import noise_image, own_inputs, own_logprobs, own_processor, save_vision_model
from tests.support.vllm_runs import WeightSync, request, serving
from tests.trainer.test_images_around import sources
from tests.upstream.vllm import QUICK_START, vllm_test_python
from trainer.sampling.engine_choice import Choice

pytestmark = [pytest.mark.full, pytest.mark.timeout(1500)]
CAT, DOG = noise_image(0), noise_image(1, 16, 40)
INTERLEAVED = {
    "rope_type": "default",
    "rope_theta": 20.0,
    "mrope_section": [6, 5, 5],
    "mrope_interleaved": True,
}
"""As the real models' configs say. transformers needs no telling."""


@pytest.fixture(autouse=True)
def installed(monkeypatch):
    for name, value in {"COPPICE_VLLM_PYTHON": str(vllm_test_python()), **QUICK_START}.items():
        monkeypatch.setenv(name, value)


@pytest.mark.parametrize(("family", "is_foreseen"), [("idefics3", False), ("qwen3_vl", True)])
async def test_logprobs_with_images_are_those_of_transformers(tmp_path, family, is_foreseen):
    text = {"rope_parameters": INTERLEAVED} if family == "qwen3_vl" else {}
    model, notices = save_vision_model(tmp_path / "model", family, **text), []
    chat, processor = chat_format(model, "m"), own_processor(model)
    adapting, learner = WeightSync(model, tmp_path, lora_rank=4), WeightSync(model, tmp_path)
    layers = sorted(
        {name.rpartition(".")[2] for name in adapting.module.peft_config["default"].target_modules}
    )
    settings = serving(model, notices, lora_rank=4, lora_layers=layers, processor=load_processor(model, "m"))

    async def gap(module, *content, seed=0, stop=()):
        messages = [{"role": "user", "content": list(content)}]
        policy = Policy(Sampler(engine, chat, Sampling(max_tokens=6), top_logprobs=3), seed)
        await policy.chat(messages, stop=stop)
        call = exchanges_of(policy)[0].call
        assert {len(each) for each in call.top_ids} == {3}
        with torch.no_grad():
            expected = own_logprobs(module, own_inputs(processor, messages), call.output_ids)
        return (expected - torch.tensor(call.logprobs)).abs().max().item()

    async with open_vllm(replace(settings, takes_images=is_foreseen)) as engine:
        assert max(learner.gaps(await engine.generate(request()))) < 1e-3
        # Two images under one text, a group on one image, and several in one prompt.
        asked = [(CAT, "what"), (noise_image(2), "what"), (CAT, "what"), (CAT, "or", DOG, "or", CAT)]
        assert max(await asyncio.gather(*(gap(learner.module, *each) for each in asked))) < 1e-3
        assert len(notices) == (not is_foreseen)
        assert await gap(learner.module, DOG, "what", stop="never said") < 1e-3

        # A placeholder in a text is no image, even before one.
        literal = [{"role": "user", "content": [chat.images.processor.placeholder[0], CAT]}]
        assert (await Policy(Sampler(engine, chat, Sampling(max_tokens=2)), 0).chat(literal)).text is not None

        await engine._supervisors[0]._client.post("/reset_mm_cache")
        assert await gap(learner.module, DOG, "forgotten") < 1e-3
        await engine.load(adapting.step().publish())
        assert await gap(adapting.module, CAT, "what") < 1e-3
        await engine.load(learner.step(0.005).publish())  # Its vision encoder has changed too.
        assert await gap(learner.module, CAT, "what") < 1e-3


async def test_auto_falls_back_where_vllm_places_an_images_tokens_otherwise(tmp_path, monkeypatch):
    monkeypatch.setattr(
        "trainer.sampling.engines.choose_engine", lambda *_, **__: Choice("vllm", [], None, None, True)
    )
    model = save_vision_model(tmp_path / "model", "qwen3_vl")  # Its config does not say `mrope_interleaved`.
    run = await train(model, tmp_path, sources(), engine={"kind": "auto"}, steps=1)
    [notice] = run.store.notices
    assert "in place of vLLM" in notice and "about a prompt with an image" in notice


async def test_a_run_samples_images_on_vllm(tmp_path):
    model = save_vision_model(tmp_path / "model", "qwen2_5_vl")
    run = await train(model, tmp_path, sources(), engine={"kind": "vllm"}, max_staleness=0)
    assert not run.store.notices and max(series(run, "logprob_gap")) < 1e-3
