"""Deals a step's samples to the ranks, so that the busiest computes as few tokens as it can."""

import sys
from bisect import bisect_left
from collections.abc import Sequence
from itertools import pairwise

from trainer.algorithm.batch import Sample
from trainer.algorithm.packing import Pack, Row, computed_tokens, pack_rows, pack_samples, sorted_rows


def deal_packs(
    samples: Sequence[Sample], budget: int, ranks: int, *, branching: bool = True, shortest_trunk: int = 0
) -> list[list[Pack]]:
    """Each rank's packs. A rank takes neighbouring branches of the tree, so each cut repeats only one prefix."""
    if ranks == 1:
        return [pack_samples(samples, budget, branching=branching, shortest_trunk=shortest_trunk)]
    rows, shared_within = (
        sorted_rows(samples),
        (sys.maxsize if shortest_trunk else budget) if branching else 0,
    )
    loads = range(sum(len(row.tokens) for row in rows) + 1)
    longest = max((len(row.tokens) for row in rows), default=0)
    load = bisect_left(
        loads, True, longest, key=lambda load: len(_starts(rows, shared_within, load)) <= ranks
    )
    bounds = pairwise([*_starts(rows, shared_within, load), len(rows)])
    hands = [
        pack_rows(rows[start:end], budget, branching=branching, shortest_trunk=shortest_trunk)
        for start, end in bounds
    ]
    hands += [[] for _ in range(ranks - len(hands))]
    if not shortest_trunk:  # Sharded ranks take their packs in step, so large ones should meet large ones.
        hands = [sorted(hand, key=lambda pack: -len(pack.tokens)) for hand in hands]
    # The lightest goes to the leader, which has other work too.
    return sorted(hands, key=computed_tokens)


def _starts(rows: Sequence[Row], budget: int, most: int) -> list[int]:
    """Where each rank's rows begin, if each takes rows until it would compute more than `most` tokens."""
    starts: list[int] = []
    closed = last = 0  # The tokens in this rank's earlier packs, and in its last.
    for index, row in enumerate(rows):
        if row.fits(last, budget):
            last += len(row.tokens) - row.shared
        else:
            closed, last = closed + last, len(row.tokens)
        if not starts or closed + last > most:
            starts.append(index)
            closed, last = 0, len(row.tokens)
    return starts
