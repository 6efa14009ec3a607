"""How a step's samples are dealt to the ranks."""

import random
from itertools import combinations, pairwise

from hypothesis import given
from hypothesis import strategies as st

from rollouts.types import Call
from tests.support.ranks import random_samples
from trainer.algorithm.batch import Sample
from trainer.algorithm.packing import pack_samples
from trainer.learner.distributed.balancing import deal_packs

seeds, rank_counts = st.integers(0, 2**32), st.integers(1, 6)


def load(packs):
    return sum(len(pack.tokens) for pack in packs)


@given(seeds, rank_counts, st.integers(0, 8), st.integers(1, 60), st.booleans())
def test_each_sample_is_dealt_once_and_whole(seed, ranks, rollouts, budget, branching):
    samples = random_samples(seed, rollouts)
    hands = deal_packs(samples, budget, ranks, branching=branching)
    packs = [pack for hand in hands for pack in hand]
    assert len(hands) == ranks and load(hands[0]) == min(map(load, hands))
    assert sorted(id(each) for pack in packs for each in pack.samples) == sorted(map(id, samples))
    for pack in packs:
        assert (len(pack.tokens) if branching else pack.padded_tokens) <= max(budget, pack.longest)
        for path, sample in zip(pack.paths, pack.samples, strict=True):
            assert [pack.tokens[slot] for slot in path.slots] == sample.call.ids[:-1]


@given(seeds, st.integers(2, 4))
def test_no_other_cut_of_the_tree_is_better(seed, ranks):
    samples = sorted(random_samples(seed, rollouts=3), key=lambda each: each.call.ids[:-1])
    best = min(
        max(load(pack_samples(samples[start:end], 1000)) for start, end in pairwise([0, *cuts, len(samples)]))
        for cuts in combinations(range(1, len(samples)), ranks - 1)
    )
    assert max(map(load, deal_packs(samples, 1000, ranks))) == best


@given(seeds, rank_counts, st.integers(1, 2000))
def test_the_busiest_rank_is_within_a_trace_of_an_even_share(seed, ranks, budget):
    chance = random.Random(seed)
    lengths = [int(chance.lognormvariate(3, 1)) + 1 for _ in range(chance.randint(1, 80))]
    samples = [Sample(Call([at] * length, [1], [0.0], []), at, 1.0, 1.0) for at, length in enumerate(lengths)]
    assert max(map(load, deal_packs(samples, budget, ranks))) <= sum(lengths) / ranks + max(lengths)
