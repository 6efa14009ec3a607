"""The plan's parts beside the bytes that the loader, the learner and the engine really hold, for each family."""

import asyncio

import numpy as np
import pytest
import torch

from rollouts.engines.base import Request, Sampling
from rollouts.engines.torch_engine import TorchEngine
from rollouts.modeling.attention import Path
from rollouts.modeling.limits import most_held
from rollouts.modeling.loading import load_module
from rollouts.schema import parse
from tests.support.families import FAMILIES, save_family
from trainer.config import RunConfig
from trainer.learner.models import load_models
from trainer.memory.needs import GIB, Device, Workload, learner_needs
from trainer.memory.reading import read_shape

CPU = Device("cpu", 64 * GIB)
LORA = {"lora": {"rank": 2}, "base_weights": "bfloat16"}
KINDS_OF_LAYER = ["llama3", "qwen3_5_moe", "gemma4", "gpt_oss", "lfm2"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return {name: save_family(tmp_path_factory.mktemp(name), name) for name in FAMILIES}


def held(tensors):
    return sum(each.nbytes for each in tensors)


def loaded(folder, work, **settings):
    config = parse(RunConfig, {"model": str(folder), **settings})
    needs = learner_needs(config, read_shape(folder), CPU, work=work, samples=True)
    return load_models(config, torch.device("cpu")).policy, needs


@pytest.mark.parametrize("family", FAMILIES)
def test_weights_are_what_the_loader_holds(saved, family):
    shape = read_shape(saved[family])
    assert shape.takes_tree
    for base_weights in ("float32", "bfloat16", "nf4"):
        module = load_module(saved[family], family, "cpu", base_weights)
        assert shape.size(base_weights) == held(module.parameters()), base_weights


@pytest.mark.parametrize("family", KINDS_OF_LAYER)
@pytest.mark.parametrize(
    "settings",
    [
        pytest.param({}, id="all"),
        pytest.param({**LORA, "precision": "bfloat16"}, id="mixed"),
        pytest.param(LORA, id="narrow", marks=pytest.mark.full),
        pytest.param(
            {**LORA, "lora": {"rank": 2, "target_modules": ["q_proj", "v_proj"]}},
            id="some",
            marks=pytest.mark.full,
        ),
    ],
)
def test_a_pass_keeps_what_is_planned(saved, family, settings):
    tokens, kept = 256, {}
    policy, needs = loaded(
        saved[family], Workload(8), token_budget=tokens, max_trace_tokens=tokens, **settings
    )
    weights = {each.untyped_storage().data_ptr() for each in policy.module.parameters()}

    def note(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        most = most_held(tokens, tokens)  # The longest trace, and a sibling.
        sibling = Path(np.append(np.arange(8), np.arange(tokens, most)), 8)
        hidden = policy.hidden([7] * most, [Path(np.arange(tokens), 0), sibling])
    policy.logits(hidden).sum().backward()
    gradients = held(each.grad for each in policy.module.parameters() if each.grad is not None)
    assert needs["gradients"] == gradients
    activations = sum(each.nbytes() for address, each in kept.items() if address not in weights)
    if "target_modules" in settings.get("lora", {}):  # Nothing is kept below the first adapter.
        assert needs["activations"] > 0.7 * activations
    else:
        assert needs["activations"] == pytest.approx(activations, rel=0.3)


@pytest.mark.parametrize("family", KINDS_OF_LAYER)
async def test_the_engine_holds_what_is_planned(saved, family):
    sampling = {"max_tokens": 16}
    batch = {"groups_per_step": 2, "group_size": 8, "max_staleness": 0, "sampling": sampling}
    policy, needs = loaded(saved[family], Workload(40, evaluates=False), **batch)
    engine = TorchEngine(policy, max_batch=256, cache_tokens=65_536)
    requests = [
        Request(
            prompt_ids=[5 + seed % 2] * 40, sampling=Sampling(**sampling), stop_ids=frozenset(), seed=seed
        )
        for seed in range(16)
    ]
    await asyncio.gather(*map(engine.generate, requests))
    cache = engine._decoder._cache
    assert needs["KV cache"] == held(each for layer in cache._layers for each in layer)
    assert needs["packed weights"] == 4 * sum(each.weight.numel() for each in engine._packed._copies)
    states = held(cache.states._tables.values())
    assert states <= needs.get("recurrent states", 0) <= 1.5 * states
