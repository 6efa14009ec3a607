"""Every family, as a tiny model with its real chat template, against transformers and peft alone."""

import functools
import gc
import random

import numpy
import peft
import pytest
import torch

from rollouts import Outcome, Policy
from rollouts.modeling.loading import chat_format
from rollouts.policy import recorded_rollout
from tests.support.chat_templates import CALLS, templated
from tests.support.checkpoints import IDS, gap, logprobs
from tests.support.dense import TEMPERATURE, dense_loss, random_groups
from tests.support.families import FAMILIES, load_plain, save_family
from tests.support.ranks import alone, configured
from tests.support.scripted import scripted_sampler
from tests.support.training import environment, series, train
from trainer.algorithm.batch import make_batch
from trainer.algorithm.packing import Path
from trainer.jobs.export import export_checkpoint

HELLO = [{"role": "user", "content": "hello"}]
SCHEMA = {"type": "object", "properties": {"text": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "save", "description": "Saves.", "parameters": SCHEMA}}]
pytestmark = pytest.mark.parametrize("family", FAMILIES)
all_weights_and_lora = pytest.mark.parametrize("lora", [None, {"rank": 4}], ids=["all", "lora"])


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return functools.cache(
        lambda family: save_family(
            tmp_path_factory.mktemp(family), family, tokenizer=templated(FAMILIES[family].template)
        )
    )


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    """No benchmark of the machine. An export collects garbage, and most of that time would go on imported modules."""
    monkeypatch.setattr("trainer.learner.rank_worker.peak_flops", lambda _: 1.0)
    gc.freeze()
    yield
    gc.unfreeze()


def gradients(module):
    return {name: each.grad for name, each in module.named_parameters() if each.grad is not None}


@all_weights_and_lora
async def test_the_trees_gradient_is_the_dense_one(family, lora, folders, tmp_path):
    sampling = {"temperature": TEMPERATURE, "max_tokens": 4}
    config = configured(folders(family), {}, lora=lora, sampling=sampling, gradient_checkpointing=bool(lora))
    plain = own = load_plain(folders(family))
    async with alone(config) as learner:
        policy = learner.models.policy
        assert policy.why_no_trees is None
        if lora:
            for each in learner.parameters:
                each.data.normal_(std=0.05)
            await learner.save_adapter(tmp_path)
            plain = peft.PeftModel.from_pretrained(own, tmp_path, is_trainable=True)
        groups = random_groups(random.Random(family), plain)
        metrics = await learner.compute_gradients(make_batch(groups, config).samples)
        (expected_loss := dense_loss(plain, plain, groups, config)).backward()
    found, expected = gradients(policy.module), gradients(own)
    assert metrics["loss"] == pytest.approx(expected_loss.item(), rel=1e-4, abs=1e-5)
    assert metrics["tokens_computed"] < metrics["tokens_dense"] and found.keys() == expected.keys()
    scale = torch.nn.utils.get_total_norm(expected.values())
    for name, each in expected.items():  # One by one, so that no small parameter, such as a sink, hides.
        assert (found[name] - each).norm() <= 1e-3 * each.norm() + 1e-6 * scale, name


@pytest.mark.parametrize("settings", [{}, {"lora": {"rank": 4}, "base_weights": "nf4"}], ids=["all", "qlora"])
async def test_sampler_and_learner_agree(family, settings, folders, tmp_path):
    # The prompt ends beyond Phi's LongRoPE switch. A reply that crosses it has a gap: see docs/models.md.
    spec = environment(prompt={"system": "name a colour " * 4, "user": "{{ word }}"})
    run = await train(folders(family), tmp_path, spec, steps=2, max_staleness=0, device="cpu", **settings)
    assert max(series(run, "logprob_gap")) < 1e-4 and min(series(run, "grad_norm")) > 0
    assert not run.store.notices


async def test_a_tool_call_goes_round_and_its_two_turns_train_as_one_trace(family, folders):
    name = FAMILIES[family].template
    policy = Policy(scripted_sampler([CALLS[name], "done"], templated(name), max_tokens=512), seed=0)
    reply = await policy.chat(HELLO, TOOLS)
    await policy.chat([*HELLO, reply.message, {"role": "tool", "name": "save", "content": "42"}], TOOLS)
    first, second = recorded_rollout(policy, Outcome([])).calls
    assert [(call.name, call.arguments) for call in reply.tool_calls] == [("save", {"text": "a"})]
    assert second.parent == 0 and second.prompt_ids[: len(first.ids)] == first.ids
    assert "42" in chat_format(folders(family), family).decode(second.prompt_ids[len(first.ids) :])


@pytest.mark.parametrize(
    ("lora", "merged"),
    [pytest.param(None, True, marks=pytest.mark.full), ({"rank": 4}, False)],
    ids=["all", "adapter"],
)
async def test_the_export_gives_the_checkpoints_logprobs_in_the_bases_own_class(
    family, lora, merged, folders, tmp_path
):
    base, out = folders(family), tmp_path / "export"
    run = await train(base, tmp_path, steps=1, lora=lora, device="cpu")
    await run.save()
    export_checkpoint(run.store.checkpoints[1], out, merged=merged)
    policy, ids = run.learner.models.policy, IDS[0].tolist()
    trained = policy.logits(policy.hidden(ids, [Path(numpy.arange(len(ids)), 0)])).log_softmax(-1)
    untrained = logprobs(plain := load_plain(base))
    exported = load_plain(out) if merged else peft.PeftModel.from_pretrained(plain, out)
    assert not merged or exported.config.architectures == [type(plain).__name__]
    assert gap(logprobs(exported), trained) < 1e-3 < 0.05 < gap(untrained, trained)
