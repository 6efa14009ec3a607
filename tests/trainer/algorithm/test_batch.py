import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from rollouts.modeling.limits import shortest_trunk
from rollouts.traces import link_calls
from rollouts.types import Call, Group, Rollout
from trainer.algorithm.advantages import advantages
from trainer.algorithm.batch import Sample, make_batch
from trainer.algorithm.losses import Tokens, token_losses
from trainer.algorithm.packing import computed_tokens, pack_samples
from trainer.config import RunConfig
from trainer.config.loss import Distill
from trainer.config.sections import AdvantageConfig
from trainer.metrics.summaries import group_metrics


def call(prompt, output):
    return Call(prompt, output, [-1.0] * len(output), [0] * len(output))


def rollout(reward, *calls, **fields):
    calls = list(calls) or [call([1], [2, 3])]
    link_calls(calls)
    return Rollout(calls, reward=reward, **fields)


def batch_of(*groups, **settings):
    config = RunConfig.model_validate({"model": "any", "advantage": {"scale": "none"}, **settings})
    return make_batch([Group(0, rollouts, index) for index, rollouts in enumerate(groups)], config)


def test_an_unscored_rollout_is_in_no_baseline_and_no_denominator():
    rollouts = [rollout(reward) for reward in (1.0, 0.8, None, 0.9)]
    batch = batch_of(rollouts)
    assert [each.advantage for each in rollouts] == pytest.approx([0.1, -0.1, None, 0])
    assert {sample.weight for sample in batch.samples} == {1 / 6}
    assert not rollouts[2].calls[0].trained


def test_a_flat_group_counts_in_the_denominator_and_costs_nothing():
    groups = [rollout(1.0), rollout(0.0)], [rollout(0.5), rollout(0.5)]
    batch = batch_of(*groups)
    assert (batch.flat, [sample.weight for sample in batch.samples]) == ({1}, [1 / 8] * 2)
    assert len(batch_of(*groups, loss={"kl_beta": 0.1}).samples) == 4
    assert batch_of(groups[1], loss={"kl_beta": 0.1}).samples == []


def test_more_traces_add_no_weight():
    rollouts = [rollout(1.0, call([1], [2]), call([3], [4]), call([5], [6])), rollout(0.0)]
    batch = batch_of(rollouts, loss={"name": "grpo"})
    assert [each.advantage for each in rollouts] == [0.5, -0.5]
    assert sum(sample.weight for sample in batch.samples if sample.rollout == 0) == pytest.approx(0.5)
    metrics = group_metrics([Group(0, rollouts)], [], batch, version=0)
    assert (metrics["reward_mean"], metrics["traces_mean"]) == (0.5, 2)


def test_a_long_trace_is_left_out_alone():
    branching = rollout(1.0, call([1], [2]), call([1, 2, 3], [4]), call([1, 2, 5], [6] * 9))
    batch = batch_of([branching, rollout(0.0)], max_trace_tokens=5)
    assert [each.trained for each in branching.calls] == [True, True, False]
    assert (batch.traces_dropped, batch.samples[0].weight) == (1, 1 / 4)


def test_a_truncated_rollout_can_stay_in_the_baseline_but_out_of_the_loss():
    batch = batch_of([rollout(1.0), rollout(0.0, stop_reason="length")], drop_truncated=True)
    assert [(sample.advantage, sample.weight) for sample in batch.samples] == [(0.5, 1 / 2)]


def test_distillation_needs_no_reward_but_a_finished_rollout():
    batch = batch_of(
        [rollout(None), rollout(None, stop_reason="timeout")], loss={"name": "distill", "teacher": "t"}
    )
    assert (len(batch.samples), batch.flat) == (1, set())


def test_nearly_equal_rewards_give_bounded_advantages_and_equal_ones_exactly_zero():
    groups = [rollout(0.35)] * 7 + [rollout(0.0)], [rollout(0.35)] * 8
    nearly, equal = advantages(groups, AdvantageConfig(baseline="leave_one_out"))
    assert max(map(abs, nearly)) < 3 and equal == [0.0] * 8


def test_the_batch_scale_is_the_whole_steps_spread():
    groups = [[rollout(reward) for reward in rewards] for rewards in ([0.0, 2.0], [4.0, 6.0, None])]
    found = advantages(groups, AdvantageConfig(scale="batch"))
    size = 1 / ((20 / 3) ** 0.5 + 1e-4)
    assert found == [pytest.approx([-size, size]), pytest.approx([-size, size, None])]


@pytest.mark.parametrize(
    ("beta", "expected"), [(0, 0.368064), (1, 0.510826), (0.5, 0.101749), (0.25, 0.071881)]
)
def test_distillation_is_the_generalised_jensen_shannon_divergence(beta, expected):
    student, teacher, unused = (
        torch.tensor([[0.5, 0.5]]).log(),
        torch.tensor([[0.9, 0.1]]).log(),
        torch.tensor([0]),
    )
    tokens = Tokens(student, *[unused] * 7, teacher_distributions=teacher)
    found = token_losses(Distill(name="distill", teacher="t", beta=beta), tokens).values
    assert found.item() == pytest.approx(expected, abs=1e-5)


IDS = st.lists(st.integers(0, 2), min_size=1, max_size=6)


@given(st.lists(st.tuples(IDS, IDS), min_size=1, max_size=12), st.integers(1, 40), st.booleans())
def test_packs_hold_each_sample_once_and_each_prefix_once(calls, budget, branching):
    samples = [Sample(call(*each), 0, 1.0, 1.0) for each in calls]
    packs = pack_samples(samples, budget, branching=branching)
    assert sorted(id(sample) for pack in packs for sample in pack.samples) == sorted(map(id, samples))
    for pack in packs:
        rows = [sample.call.ids[:-1] for sample in pack.samples]
        assert [[pack.tokens[slot] for slot in path.slots] for path in pack.paths] == rows
        assert len(pack.tokens) == len({tuple(row[: end + 1]) for row in rows for end in range(len(row))})
        assert (len(pack.tokens) if branching else pack.padded_tokens) <= max(budget, pack.longest)


@given(st.lists(st.tuples(IDS, IDS), min_size=1, max_size=12), st.integers(1, 40))
def test_trunks_and_packs_spell_each_sample_within_the_bound(calls, budget):
    samples = [Sample(call(*each), 0, 1.0, 1.0) for each in calls]
    packs = pack_samples(samples, budget, shortest_trunk=shortest_trunk(budget, 0, "cpu"))
    assert sorted(id(sample) for pack in packs for sample in pack.samples) == sorted(map(id, samples))
    chains = [pack.trunk.chain if pack.trunk else [] for pack in packs]
    for pack, chain in zip(packs, chains, strict=True):
        tokens = [token for each in (*chain, pack) for token in each.tokens]
        assert [[tokens[slot] for slot in path.slots] for path in pack.paths] == [
            sample.call.ids[:-1] for sample in pack.samples
        ]
        assert len(tokens) <= max(budget, pack.longest + budget // 4)
        assert all(trunk.packs == sum(trunk in each for each in chains) for trunk in chain)


@pytest.mark.parametrize("prompt", [1800, 2300, 4000, 40_000])
@pytest.mark.parametrize("reply", [8, 200])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_a_long_prompt_is_computed_once_at_the_default_budget(prompt, reply, device):
    samples = [Sample(call([7] * prompt, [at] * (reply + 1)), at, 1.0, 1.0) for at in range(16)]
    shortest = shortest_trunk(2048, prompt + reply, device)
    assert computed_tokens(pack_samples(samples, 2048, shortest_trunk=shortest)) == prompt + 16 * reply


def test_long_replies_keep_flex_attention_below_a_short_prompt():
    samples = [Sample(call([7] * 200, [at] * 16_000), at, 1.0, 1.0) for at in range(8)]
    packs = pack_samples(samples, 2048, shortest_trunk=shortest_trunk(2048, 16_200, "cuda"))
    assert [pack.trunk for pack in packs] == [None] * 8
