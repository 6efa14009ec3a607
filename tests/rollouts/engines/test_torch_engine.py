import asyncio
import random
import time
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import AutoModelForCausalLM

from rollouts.engines.base import Request, Sampling
from rollouts.engines.draw import draw
from rollouts.engines.torch_engine import TorchEngine
from rollouts.modeling.device import on_device
from rollouts.modeling.language_model import LanguageModel
from rollouts.modeling.loading import load_module
from rollouts.types import Call
from tests.support.families import load_plain, save_family
from tests.support.models import ARCHITECTURES, save_tiny_model


def request(prompt, seed=0, top=0, stop_ids=(), **sampling):
    return Request(list(prompt), Sampling(**{"max_tokens": 6, **sampling}), frozenset(stop_ids), seed, top)


def engine_of(folder, **settings):
    model = LanguageModel(load_module(folder, "tiny"), "tiny")
    return TorchEngine(model, **{"max_batch": 64, "cache_tokens": 4096, **settings}), model


def count_tokens(model):
    """The number of tokens in each pass from now on."""
    counts = []
    model.module.get_input_embeddings().register_forward_hook(
        lambda _, inputs, __: counts.append(inputs[0].numel())
    )
    return counts


@torch.no_grad()
def plain_logprobs(module, call, temperature=1.0):
    logits = module(torch.tensor([call.ids[:-1]])).logits[0, len(call.prompt_ids) - 1 :]
    return (logits / temperature).log_softmax(-1)


def assert_exact(module, call, temperature=1.0):
    expected = plain_logprobs(module, call, temperature)[range(len(call.output_ids)), call.output_ids]
    assert call.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
async def test_calls_that_come_and_go_get_the_models_own_logprobs(architecture, tmp_path, monkeypatch):
    monkeypatch.setattr("rollouts.engines.prefix_cache.INITIAL_SLOTS", 8)
    folder = save_tiny_model(tmp_path, architecture)
    engine, _ = engine_of(folder, cache_tokens=64, max_batch=6)  # So that calls wait, and slots are reused.
    module = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")
    chance = random.Random(0)

    async def converse(seed):
        await asyncio.sleep(chance.random() / 20)
        prompt = [chance.choice([3, 4]) for _ in range(chance.randint(1, 6))]
        for _ in range(2):
            call = await engine.generate(
                request(prompt, seed, temperature=0.6, max_tokens=chance.randint(1, 7))
            )
            assert_exact(module, call, 0.6)
            prompt = [*call.ids, 9]

    await asyncio.gather(*map(converse, range(12)))


async def test_a_shared_prefix_is_computed_once_and_finished_calls_leave(tiny_model):
    engine, model = engine_of(tiny_model)
    counts = count_tokens(model)
    system = list(range(10, 40))
    requests = [request([*system, task], seed, max_tokens=2 + task) for task in (0, 1) for seed in range(4)]
    first = (await asyncio.gather(*map(engine.generate, requests)))[-1]
    assert counts[0] == len(system) + 2 and counts[1] <= 8 and counts[2] <= 4 and len(counts) == 3
    await engine.generate(request([*first.ids, 5, 6], max_tokens=1))
    assert counts[3] == 3  # The last sampled token and the two after it.


async def converse_in_turn(engine, prompts, turns):
    seen = [0] * len(prompts)
    for _ in range(turns):
        for at, prompt in enumerate(prompts):
            asked = replace(request(prompt, max_tokens=2), seen_tokens=seen[at])
            seen[at] = len(prompt)
            prompt += [*(await engine.generate(asked)).output_ids, 5]


async def test_conversations_keep_their_history_while_they_wait(tiny_model, monkeypatch):
    monkeypatch.setattr("rollouts.engines.prefix_cache.INITIAL_SLOTS", 8)
    engine, model = engine_of(tiny_model)
    counts, prompts = count_tokens(model), [[first] for first in range(10, 18)]
    await converse_in_turn(engine, prompts, 20)
    assert sum(counts) < 2.5 * sum(map(len, prompts))


@pytest.mark.parametrize("family", ["phi", "lfm2"])
async def test_conversations_that_overflow_the_cache_take_turns_in_it(family, tmp_path):
    folder = save_family(tmp_path, family)
    (engine, model), module = engine_of(folder, cache_tokens=1024), load_plain(folder)
    counts = count_tokens(model)

    async def converse(first):
        prompt, seen = [first], 0
        for _ in range(20):
            call = await engine.generate(replace(request(prompt, first, max_tokens=2), seen_tokens=seen))
            prompt, seen = [*call.ids, *range(20, 30)], len(prompt)
        return call

    calls = await asyncio.gather(*map(converse, range(10, 26)))
    for call in calls:
        assert_exact(module, call)
    distinct = sum(len(call.ids) for call in calls)
    assert distinct > 3 * 1024 and sum(counts) < 4 * distinct  # In order of arrival, it is ten times as many.


async def test_a_call_that_lost_its_history_does_not_wait_for_a_busy_engine_to_fall_idle(tiny_model):
    engine, _ = engine_of(tiny_model, cache_tokens=1024)
    lost, *others = (
        replace(request([first] * 400, max_tokens=1), seen_tokens=400) for first in range(10, 14)
    )
    for each in (lost, *others):
        await engine.generate(each)
    assert engine._decoder.lost_tokens(lost) == 400
    busy = asyncio.create_task(engine.generate(request([5], max_tokens=300)))
    await engine.generate(lost)
    assert not busy.done()
    busy.cancel()


async def test_finished_conversations_do_not_grow_the_cache(tiny_model, monkeypatch):
    monkeypatch.setattr("rollouts.engines.prefix_cache.INITIAL_SLOTS", 32)
    engine, _ = engine_of(tiny_model)
    for first in range(10, 40):
        await converse_in_turn(engine, [[first]], 3)
    assert len(engine._decoder._cache._users) == 32


async def test_a_recurrent_model_goes_on_from_the_states_that_it_kept(tmp_path):
    folder = save_family(tmp_path, "qwen3_5")
    (engine, model), module = engine_of(folder), load_plain(folder)
    counts, system = count_tokens(model), list(range(10, 110))

    async def computed(*prompts):
        counts.clear()
        calls = await asyncio.gather(
            *(engine.generate(request(each, seed)) for seed, each in enumerate(prompts))
        )
        for call in calls:
            assert_exact(module, call)
        return counts[0], calls[0]

    count, first = await computed(*[[*system, 3, 4]] * 3)
    assert count == len(system) + 2 and len(counts) == 6
    assert (await computed([*first.ids, 5, 6]))[0] == 3
    assert (await computed([*system, 5]))[0] == len(system) + 1  # No call had parted there,
    assert (await computed([*system, 6]))[0] == 1  # but now one has.


@pytest.mark.parametrize("family", ["qwen3_5", "lfm2", "phi"])
async def test_states_survive_any_traffic_and_stay_few(family, tmp_path, monkeypatch):
    monkeypatch.setattr("rollouts.engines.prefix_cache.INITIAL_SLOTS", 8)
    monkeypatch.setattr("rollouts.engines.state_cache.SPARE_STATES", 1)
    folder, chance = save_family(tmp_path, family), random.Random(1)
    (engine, _), module = engine_of(folder, cache_tokens=120, max_batch=5), load_plain(folder)

    async def converse():
        prompt = [chance.choice([3, 4]) for _ in range(chance.randint(1, 9))]
        for _ in range(3):
            call = await engine.generate(
                request(prompt, chance.randrange(2), max_tokens=chance.randint(1, 4))
            )
            for at, logprob in enumerate(call.logprobs):  # Under LongRoPE each token has its own row.
                assert_exact(
                    module, Call(prompt + call.output_ids[:at], call.output_ids[at : at + 1], [logprob], [])
                )
            prompt = call.ids[: chance.randint(len(prompt), len(call.ids))] + [9] * chance.randrange(3)

    await asyncio.gather(*(converse() for _ in range(16)))
    assert family == "phi" or engine._decoder._cache.states._size <= 1 + 4 * 5


@pytest.mark.parametrize(("architecture", "batches"), [("bloom", 1), ("mamba", 2)])
async def test_rows_are_decoded_in_batches(architecture, batches, tmp_path):
    engine, model = engine_of(save_tiny_model(tmp_path, architecture))
    counts = count_tokens(model)
    await asyncio.gather(
        *(engine.generate(request([7] * length, seed)) for length in (4, 5) for seed in range(4))
    )
    assert len(counts) == 6 * batches


async def test_a_call_depends_on_its_seed_and_not_on_its_company(tiny_model):
    engine, _ = engine_of(tiny_model)
    together = await asyncio.gather(*(engine.generate(request([5, 6], seed)) for seed in range(5)))
    assert (await engine.generate(request([5, 6], 3))).output_ids == together[3].output_ids
    assert len({tuple(call.output_ids) for call in together}) == 5


async def test_a_call_ends_with_its_stop_token_and_lists_alternatives(tiny_model):
    engine, _ = engine_of(tiny_model)
    whole = await engine.generate(request([5, 6], top=3))
    expected = plain_logprobs(AutoModelForCausalLM.from_pretrained(tiny_model), whole).topk(3)
    assert whole.top_ids == expected.indices.tolist()
    assert torch.allclose(torch.tensor(whole.top_logprobs), expected.values, atol=1e-4)
    stopped = await engine.generate(request([5, 6], stop_ids=[whole.output_ids[2]]))
    assert (stopped.output_ids, stopped.finish_reason, whole.finish_reason) == (
        whole.output_ids[:3],
        "stop",
        "length",
    )


async def test_an_update_lands_in_a_running_call_and_no_new_call_sees_the_old_cache(tiny_model):
    engine, model = engine_of(tiny_model)
    counts, prompt = count_tokens(model), range(10, 30)
    plain = AutoModelForCausalLM.from_pretrained(tiny_model)
    running = asyncio.create_task(engine.generate(request(prompt, max_tokens=300)))
    while not counts:
        await asyncio.sleep(0)

    @torch.no_grad()
    def update():
        for module in (model.module, plain):
            module.model.layers[0].self_attn.v_proj.weight.mul_(-1)
        model.version = 1

    await on_device(update)
    later = await engine.generate(request(prompt, max_tokens=20))  # Long enough to use packed weights.
    assert_exact(plain, later)
    versions = (await running).versions
    assert (
        later.versions == [1] * 20 and versions == sorted(versions) and (versions[0], versions[-1]) == (0, 1)
    )


async def test_an_engine_that_waited_for_the_device_keeps_it_as_long(tiny_model, monkeypatch):
    clock = SimpleNamespace(now=0)
    monkeypatch.setattr("rollouts.engines.torch_engine.time", SimpleNamespace(perf_counter=lambda: clock.now))
    engine, model = engine_of(tiny_model)
    counts, passes_before_packs = count_tokens(model), []
    model.module.model.register_forward_hook(lambda *_: setattr(clock, "now", clock.now + 1))

    def pack():
        passes_before_packs.append(len(counts))
        time.sleep(0.2)  # For the engine to ask for its next turn.
        clock.now += 10

    sampling = asyncio.create_task(engine.generate(request([3, 4], max_tokens=100)))
    while not counts:
        await asyncio.sleep(0)
    for _ in range(4):
        await on_device(pack)
    assert len((await sampling).output_ids) == 100
    assert passes_before_packs[-1] - passes_before_packs[0] >= 10


async def test_a_cancelled_call_stops_costing(tiny_model):
    engine, model = engine_of(tiny_model)
    counts = count_tokens(model)
    running = asyncio.create_task(engine.generate(request([5], max_tokens=2000)))
    while not counts:
        await asyncio.sleep(0)
    running.cancel()
    await engine.generate(request([6]))
    assert counts[-1] == 1 and len(counts) < 100


async def test_a_failure_reaches_every_caller(tiny_model):
    engine, model = engine_of(tiny_model, max_batch=1)
    torch.nn.init.constant_(model.module.model.norm.weight, torch.nan)
    failures = await asyncio.gather(
        *(engine.generate(request([5])) for _ in range(3)), return_exceptions=True
    )
    assert all("not finite" in str(failure) for failure in failures)


@pytest.mark.parametrize(
    ("sampling", "expected"),
    [
        ({}, [0.1, 0.5, 0.15, 0.25]),
        ({"temperature": 0.5}, [0.01 / 0.345, 0.25 / 0.345, 0.0225 / 0.345, 0.0625 / 0.345]),
        ({"temperature": 0}, [0, 1, 0, 0]),
        ({"top_k": 2}, [0, 2 / 3, 0, 1 / 3]),
        ({"top_p": 0.8}, [0, 0.5 / 0.9, 0.15 / 0.9, 0.25 / 0.9]),
    ],
)
def test_tokens_are_drawn_in_proportion(sampling, expected):
    logits = torch.tensor([[0.1, 0.5, 0.15, 0.25]]).log()
    tokens = draw(logits, [0] * 1000, [index / 1000 for index in range(1000)], Sampling(**sampling), 0).tokens
    assert [tokens.count(token) / 1000 for token in range(4)] == pytest.approx(expected, abs=2e-3)


@pytest.mark.parametrize("vocabulary", [1, 255, 256, 1000])
def test_a_draw_is_where_the_running_sum_passes_its_number_and_never_an_impossible_token(vocabulary):
    chance = np.random.default_rng(vocabulary)
    weights = chance.exponential(size=(3, vocabulary)) * (chance.random((3, vocabulary)) < 0.1)
    weights[:, vocabulary // 3] = 1
    weights[0, vocabulary // 3 + 1 :] = 0
    uniforms, rows = [0.0] * 3 + [1 - 2**-53] * 3 + chance.random(300).tolist(), [0, 1, 2] * 102
    ends = weights.cumsum(1) / weights.cumsum(1)[:, -1:]
    expected = [int((ends[row] <= uniform).sum()) for row, uniform in zip(rows, uniforms, strict=True)]
    assert draw(torch.tensor(weights).log().float(), rows, uniforms, Sampling(), 0).tokens == expected


async def test_a_stop_condition_ends_one_call_at_its_token_and_no_more_is_computed(tiny_model):
    engine, model = engine_of(tiny_model)
    whole = await engine.generate(asked := request([3, 4, 5], max_tokens=12))
    passes = count_tokens(model)
    call = await engine.generate(replace(asked, stop_when=lambda ids: ids == whole.output_ids[:4]))
    assert (call.output_ids, call.finish_reason, len(passes)) == (whole.output_ids[:4], "stop", 4)
