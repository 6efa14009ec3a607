"""From messages with images to gradients, against transformers' own processor and dense rows."""

import asyncio
import functools
import json
import re
from dataclasses import dataclass, replace

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rollouts.chat.portable import portable_template
from rollouts.chat.template import CALL, TOOLS
from rollouts.chat.written_reply import reply_ids
from rollouts.engines.base import Sampling
from rollouts.engines.torch_engine import TorchEngine
from rollouts.errors import CoppiceError
from rollouts.image_tokens import from_stored, image_ids, image_spans, plain_ids, to_stored
from rollouts.modeling import attention, vision
from rollouts.modeling.loading import chat_format
from rollouts.policy import Policy, Sampler, exchanges_of, recorded_rollout
from rollouts.types import Call, Outcome
from tests.support.families import load_plain
from tests.support.models import CHATML
from tests.support.ranks import DDP, FSDP, alone, assert_same_step, configured, save, together
from tests.support.vision import (
    VISION,
    noise_image,
    own_inputs,
    own_logprobs,
    own_processor,
    save_vision_model,
)
from tests.trainer.learner.test_invariant import flat_gradient
from trainer.algorithm.batch import Sample
from trainer.config import RunConfig
from trainer.learner.learner import Learner
from trainer.learner.models import load_models
from trainer.learner.rank_worker import RankWorker

CAT, DOG, TALL = noise_image(0), noise_image(1), noise_image(2, 16, 40)
SLOW = ("qwen2_vl", "qwen3_vl_moe")
FAMILIES = [pytest.param(name, marks=[pytest.mark.full] * (name in SLOW)) for name in VISION]
CROPS = {"do_pan_and_scan": True, "pan_and_scan_min_crop_size": 8, "pan_and_scan_max_num_crops": 2}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return functools.cache(lambda name, seed=0: save_vision_model(tmp_path_factory.mktemp(name), name, seed))


@pytest.fixture(autouse=True)
def small_tiles(monkeypatch):
    """So that an image does not fit in one."""
    monkeypatch.setitem(attention.TILE_LIMITS, "cpu", (3, 7))
    monkeypatch.setattr("trainer.learner.rank_worker.peak_flops", lambda _: 1.0)


def user(*content):
    return {"role": "user", "content": list(content)}


def learner_of(folder, **settings):
    config = RunConfig.model_validate({"model": str(folder), "loss": {"name": "sft"}, **settings})
    return Learner(RankWorker(load_models(config, torch.device("cpu")), config), config)


def sampler_of(learner, folder, **kwargs):
    engine = TorchEngine(learner.models.policy, max_batch=16, cache_tokens=4096)
    return Sampler(engine, chat_format(folder, "tiny", processor_kwargs=kwargs), Sampling(max_tokens=4))


@dataclass
class Says:
    """An engine with a fixed reply."""

    ids: list[int]
    context_length: int = 4096

    async def generate(self, request):
        return Call(
            request.prompt_ids, self.ids, [0.0] * len(self.ids), [0] * len(self.ids), finish_reason="length"
        )


async def calls_of(sampler):
    """Each with its messages: two images under one text, twice, several in a prompt, none, and one in a later turn."""

    async def play(seed, *messages):
        policy = Policy(sampler, seed)
        await policy.chat(messages)
        return messages, exchanges_of(policy)[0].call

    asked = [user(image, "name a colour") for image in (CAT, DOG, CAT)]
    asked += [user("red", TALL, CAT, "green", TALL, "blue"), user("name a colour")]
    played = await asyncio.gather(*(play(seed, each) for seed, each in enumerate(asked)))
    # The first reply is fixed, so that the template gives the same ids for its text.
    later = [asked[0], {"role": "assistant", "content": "red"}, user("hello", DOG)]
    policy = Policy(replace(sampler, engine=Says(reply_ids(sampler.chat, later[:1], later[1], [])[:-1])), 0)
    await policy.chat(later[:1])
    policy._sampler = sampler
    await policy.chat(later)
    _, second = recorded_rollout(policy, Outcome([])).calls
    assert second.parent == 0 or "<think>" in sampler.chat.template.source  # Qwen3.5 rewrites its history.
    return [*played, (later, second)]


@pytest.mark.parametrize("family", FAMILIES)
async def test_logprobs_and_gradients_equal_those_of_dense_rows(folders, family):
    folder, kwargs = folders(family), CROPS if family == "gemma3" else {}
    module, processor = load_plain(folder), own_processor(folder)
    frozen = learner_of(folder, processor_kwargs=kwargs)
    played = await calls_of(sampler_of(frozen, folder, **kwargs))
    samples = [Sample(call, index, 0.0, 1 + index) for index, (_, call) in enumerate(played)]
    for (messages, call), sample in zip(played, samples, strict=True):
        inputs = own_inputs(processor, messages, **kwargs)
        assert plain_ids(call.prompt_ids) == inputs["input_ids"][0].tolist()
        logprobs = own_logprobs(module, inputs, call.output_ids)
        assert call.logprobs == pytest.approx(logprobs.tolist(), abs=1e-4)
        (-sample.weight * logprobs.sum()).backward()
    text = {*module.get_decoder().parameters(), *module.lm_head.parameters()}
    is_text = torch.cat([torch.full([each.numel()], each in text) for each in module.parameters()])
    expected = flat_gradient(module)
    assert expected[~is_text].norm() > 0.01 * expected.norm()

    trained = learner_of(
        folder, processor_kwargs=kwargs, train_vision_encoder=True, gradient_checkpointing=True
    )
    for learner, budget, wanted in [
        (frozen, 1, expected * is_text),
        (frozen, 9999, expected * is_text),
        (trained, 9999, expected),
    ]:
        learner.token_budget = budget
        metrics = await learner.compute_gradients(samples)
        assert (flat_gradient(learner.models.policy.module) - wanted).norm() <= 1e-4 * wanted.norm()
    assert metrics["tokens_computed"] <= metrics["tokens_dense"] - 2 * len(played[0][1].prompt_ids) + 20
    # Once for the sampler and both steps together.
    assert [(await each.update(0))["images_encoded"] for each in (frozen, trained, frozen)] == [3, 3, 0]


@pytest.mark.parametrize("family", ["idefics3", "gemma3", "qwen3_vl"])
async def test_a_literal_or_sampled_image_token_is_an_ordinary_one(folders, family):
    """transformers' own model takes no such row, unless the literal ones are a twin token with the same embedding."""
    folder = folders(family)
    module, processor, learner = load_plain(folder), own_processor(folder), learner_of(folder)
    sampler = sampler_of(learner, folder)
    (name, placeholder), token = sampler.chat.images.processor.placeholder, processor.image_token
    policy = Policy(replace(sampler, engine=Says([placeholder, 9, placeholder])), 0)
    asked = [user(f"{token} {name}", CAT, token, DOG)]
    reply = await policy.chat(asked)
    policy._sampler = sampler
    await policy.chat([*asked, reply.message, user(name, TALL, token)])
    first, call = recorded_rollout(policy, Outcome([])).calls
    assert call.parent == 0 and first.prompt_ids.count(placeholder) == (1 if token != name else 3)
    shown = [span.sha256 for span in image_spans(call.prompt_ids) if not span.row]
    assert shown == [CAT.sha256, DOG.sha256, TALL.sha256]

    twin, table = 1 + max(each for each in call.ids if each < 200), module.get_input_embeddings().weight
    module.lm_head.weight = torch.nn.Parameter(module.lm_head.weight.clone())
    table.data[twin] = table.data[placeholder]
    inputs = own_inputs(processor, [user(CAT, DOG, TALL)])
    ids = torch.tensor([plain_ids([twin if each == placeholder else each for each in call.prompt_ids])])
    rows = {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
    rows |= {key: (ids == placeholder).long() for key in inputs if key.endswith("token_type_ids")}
    expected = own_logprobs(module, {**inputs, **rows}, call.output_ids)
    assert call.logprobs == pytest.approx(expected.tolist(), abs=1e-4)
    metrics = await learner.compute_gradients([Sample(first, 0, 0.0, 0.0), Sample(call, 0, 0.0, 1.0)])
    assert metrics["loss"] == pytest.approx(-expected.sum().item(), abs=1e-3)


@pytest.mark.parametrize("family", ["idefics3", "gemma3", "qwen2_5_vl", "qwen3_vl"])
async def test_an_image_is_shown_from_a_tool_and_under_a_template_for_text(folders, family):
    result = {
        "role": "tool",
        "name": "example",
        "content": ["before", {"type": "image_url", "image_url": {"url": DOG.url}}],
    }
    for template in (None, CHATML):
        chat = chat_format(folders(family), "tiny", template)
        policy = Policy(Sampler(Says([9]), chat, Sampling()), 0)
        await policy.chat(
            [{"role": "system", "content": "red"}, user(CAT.open(), "hello"), CALL, result], TOOLS
        )
        call = exchanges_of(policy)[0].call
        assert [span.sha256 for span in image_spans(call.prompt_ids) if not span.row] == list(call.images)
        assert list(call.images) == [CAT.sha256, DOG.sha256]
        assert re.search(r"red.*hello.*before", prompt := chat.decode(call.prompt_ids), re.DOTALL)
        assert prompt.count("<|vision_start|>") == 2 * family.startswith("qwen") and "'type'" not in prompt
        # An export's template gives transformers' processor the same prompt.
        processor, asked = own_processor(folders(family)), exchanges_of(policy)[0].asked
        text = processor.tokenizer.apply_chat_template(
            asked, TOOLS, chat_template=portable_template(chat), add_generation_prompt=True, tokenize=False
        )
        exported = processor(text=text, images=[CAT.open(), DOG.open()], add_special_tokens=False)
        assert exported["input_ids"][0] == plain_ids(call.prompt_ids)


async def test_what_cannot_be_shown_is_refused(folders, tiny_model):
    async def ask(chat, *content):
        await Policy(Sampler(Says([9], context_length=300), chat, Sampling()), 0).chat([user(*content)])

    qwen = chat_format(folders("qwen3_vl"), "tiny")
    for chat, content, problem in [
        (chat_format(tiny_model, "small"), [CAT], "Model 'small' cannot be shown images"),
        (qwen, [noise_image(0, 500, 2)], "refuses an image of 500 x 2 pixels"),
        (qwen, [{"type": "image", "sha256": CAT.sha256}], "named only by its hash"),
        (qwen, [CAT] * 1000, "about 6000 tokens, and the context holds 300"),
    ]:
        with pytest.raises(CoppiceError, match=problem):
            await ask(chat, *content)
    for folder, kwargs, problem in [
        (tiny_model, {"size": 1}, "cannot be shown images"),
        (
            folders("idefics3"),
            {"do_image_spliting": False},
            "no option 'do_image_spliting'. It has .*do_image_splitting",
        ),
        (folders("idefics3"), {"size": "large"}, "refuses them"),
    ]:
        with pytest.raises(CoppiceError, match=f"processor_kwargs: .*{problem}"):
            chat_format(folder, "tiny", processor_kwargs=kwargs)
    with pytest.raises(CoppiceError, match=r"train_vision_encoder: .* cannot be shown images"):
        learner_of(tiny_model, train_vision_encoder=True)


async def test_the_cache_is_bounded_and_never_stale(folders, monkeypatch):
    folder = folders("qwen3_vl")
    learner = learner_of(folder, train_vision_encoder=True, lora={"rank": 2})
    sampler, encoder = sampler_of(learner, folder), learner.models.policy.vision
    for _ in range(2):
        calls = [call for _, call in await calls_of(sampler)]
        metrics = await learner.compute_gradients([Sample(call, 0, 0.0, 1.0) for call in calls])
        assert metrics["loss"] == pytest.approx(-sum(sum(call.logprobs) for call in calls), abs=1e-3)
        assert (await learner.update(0.05))["images_encoded"] == 6
    assert all(
        each.any()
        for name, each in learner.models.policy.module.named_parameters()
        if "visual" in name and "lora_B" in name and "blocks.0" in name
    )
    monkeypatch.setattr(vision, "IMAGE_CACHE_BYTES", 4000)
    monkeypatch.setattr(vision, "REMEMBERED_GRIDS", 1)
    calls = [call for _, call in await calls_of(sampler)]
    metrics = await learner.compute_gradients([Sample(call, 0, 0.0, 1.0) for call in calls])
    assert metrics["loss"] == pytest.approx(-sum(sum(call.logprobs) for call in calls), abs=1e-3)
    assert 0 < sum(each.nbytes for each in encoder._features.values()) <= 4000


async def test_the_reference_shares_features_and_a_teacher_has_its_own(folders):
    folder, other = folders("gemma3"), folders("gemma3", 1)
    learner = learner_of(
        folder, loss={"name": "distill", "teacher": str(other), "kl_beta": 0.1}, base_weights="bfloat16"
    )
    calls = [call for _, call in await calls_of(sampler_of(learner, folder))]
    metrics = await learner.compute_gradients([Sample(call, 0, 0.0, 1.0) for call in calls])
    assert metrics["logprob_gap"] < 1e-4 and metrics["kl"] < 1e-3 < metrics["loss"]
    assert [model.vision.encoded for model in learner.models.all] == [3, 3, 3]
    assert learner.models.frozen_copy.vision is learner.models.policy.vision


@pytest.mark.full
@pytest.mark.parametrize("family", ["idefics3", "gemma3", "qwen2_5_vl", "qwen3_vl"])
async def test_an_adapted_encoder_on_narrow_weights_comes_back_from_its_checkpoint(folders, family, tmp_path):
    folder, settings = folders(family), {"lora": {"rank": 2}, "train_vision_encoder": True}
    learner = learner_of(folder, base_weights="nf4", precision="bfloat16", **settings)
    samples = [Sample(call, 0, 0.0, 1.0) for _, call in await calls_of(sampler_of(learner, folder))]
    sampled = -sum(sum(each.call.logprobs) for each in samples)
    assert (await learner.compute_gradients(samples))["loss"] == pytest.approx(sampled, rel=2e-3)
    await learner.update(0.05)
    trained = (await learner.compute_gradients(samples))["loss"]
    fork = learner_of(await save(learner, tmp_path / "saved"), precision="bfloat16", **settings)
    assert fork.models.parent_adapter and trained != pytest.approx(sampled, rel=0.02)
    assert (await fork.compute_gradients(samples))["loss"] == pytest.approx(trained, rel=1e-5)


@pytest.mark.full
@pytest.mark.parametrize(("ranks", "lora"), [(DDP, None), (FSDP, None), (FSDP, {"rank": 2})])
async def test_several_ranks_compute_what_one_does(folders, ranks, lora):
    folder = folders("qwen3_vl")
    played = await calls_of(sampler_of(learner_of(folder), folder))
    samples = [Sample(call, index, 1 - index, 0.1) for index, (_, call) in enumerate(played)]
    config = configured(folder, ranks, train_vision_encoder=True, lora=lora)
    async with together(config) as several, alone(config) as one:
        for some, budget in [(samples, 1000), (samples, 1), (samples[:1], 1000)]:
            await assert_same_step(several, one, some, budget)


_SPANS = st.builds(
    image_ids,
    st.sampled_from(["0" * 64, "f" * 64]),
    st.sampled_from([0, 7]),
    st.integers(1, 3),
    st.integers(0, 3),
)


@given(st.lists(_SPANS | st.lists(st.integers(0, 9))), st.integers(0, 9))
def test_any_stretch_of_ids_comes_back_from_its_stored_form(pieces, start):
    ids = [each for piece in pieces for each in piece][start:]
    stored, spans = json.loads(json.dumps(to_stored(ids)))
    assert from_stored(stored, spans) == ids and all(0 <= each <= 9 for each in stored)
    assert bool(spans) == (stored != ids)
