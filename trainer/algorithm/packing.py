"""Packs a step's calls into prefix trees, each within a token budget.

Where the calls that share a long prefix do not fit in one pack, that prefix becomes a trunk, from which packs hang.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rollouts.modeling.attention import Path, leaves
from rollouts.modeling.limits import most_held
from trainer.algorithm.batch import Sample


@dataclass(eq=False)
class Trunk:
    """Tokens that are computed once for all the packs below them. A node's slot is its depth."""

    above: "Trunk | None"
    end: int
    sample: Sample
    """Any that passes through it."""
    packs: int = 0
    """How many hang from it, or from trunks below it."""

    @property
    def path(self) -> Path:
        return Path(np.arange(self.end), self.above.end if self.above else 0)

    @property
    def tokens(self) -> list[int]:
        return self.sample.call.ids[self.path.fresh : self.end]

    @property
    def chain(self) -> list["Trunk"]:
        """From the root down to itself."""
        return [*(self.above.chain if self.above else []), self]


@dataclass
class Pack:
    """One micro-batch. Loss belongs to samples and not to nodes, so identical siblings keep their advantages."""

    tokens: list[int] = field(default_factory=list)
    paths: list[Path] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)
    """Each with the path of the same index."""
    trunk: Trunk | None = None
    """Its tokens are not among `tokens`, whose slots follow its own."""
    longest: int = 0

    def add(self, row: "Row") -> None:
        """After the row that comes before it, unless it is the first."""
        known = self.paths[-1].slots[: row.shared] if self.paths else np.arange(self.held)
        fresh = self.held + np.arange(len(row.tokens) - len(known))
        self.paths.append(Path(np.concatenate([known, fresh]), len(known)))
        self.tokens += row.tokens[len(known) :]
        self.samples.append(row.sample)
        self.longest = max(self.longest, len(row.tokens))

    @property
    def held(self) -> int:
        """The tokens whose activations are in memory while it is computed."""
        return len(self.tokens) + (self.trunk.end if self.trunk else 0)

    def predictors(self) -> NDArray[np.int64]:
        """For each sampled token of each sample, the node whose logits predict it."""
        pairs = zip(self.paths, self.samples, strict=True)
        return np.concatenate([path.slots[-len(sample.call.output_ids) :] for path, sample in pairs])

    @property
    def padded_tokens(self) -> int:
        """What it costs as rows."""
        return len(rows := leaves(self.paths)) * max(map(len, rows))


class Row(NamedTuple):
    """A sample's tokens but for the last, from which nothing is predicted."""

    tokens: list[int]
    shared: int
    """How many of them the row before it has too."""
    sample: Sample

    def fits(self, pack_tokens: int, budget: int) -> bool:
        """Whether it can join the pack that the row before it is in."""
        return pack_tokens + len(self.tokens) - self.shared <= max(budget, len(self.tokens))

    def fits_beside(self, pack: Pack, budget: int) -> bool:
        """Likewise, where that pack is computed as rows."""
        rows = leaves(pack.paths)
        count = len(rows) + (self.shared < len(rows[-1]))
        return count == 1 or count * max(len(self.tokens), *map(len, rows)) <= budget


def pack_samples(
    samples: Sequence[Sample], budget: int, *, branching: bool = True, shortest_trunk: int = 0
) -> list[Pack]:
    """Without `branching`, a model computes each pack as a padded batch of rows. A `shortest_trunk` of 0 means none."""
    return pack_rows(sorted_rows(samples), budget, branching=branching, shortest_trunk=shortest_trunk)


def computed_tokens(packs: Sequence[Pack]) -> int:
    trunks = {trunk for pack in packs if pack.trunk for trunk in pack.trunk.chain}
    return sum(len(each.tokens) for each in packs) + sum(len(each.tokens) for each in trunks)


def sorted_rows(samples: Sequence[Sample]) -> list[Row]:
    """In a tree's depth-first order."""
    rows: list[Row] = []
    for tokens, sample in sorted(((each.call.ids[:-1], each) for each in samples), key=lambda pair: pair[0]):
        rows.append(Row(tokens, _shared_length(rows[-1].tokens, tokens) if rows else 0, sample))
    return rows


def pack_rows(
    rows: Sequence[Row], budget: int, *, branching: bool = True, shortest_trunk: int = 0
) -> list[Pack]:
    """A trace that is over the budget gets a pack to itself, so at a budget of 0 each pack is one trace."""
    if branching and shortest_trunk:
        return _hang(rows, budget, None, shortest_trunk)
    packs: list[Pack] = []
    for row in rows:
        if not packs or not (
            row.fits(len(packs[-1].tokens), budget) if branching else row.fits_beside(packs[-1], budget)
        ):
            packs.append(Pack())
        packs[-1].add(row)
    return packs


def _hang(rows: Sequence[Row], budget: int, trunk: Trunk | None, shortest: int) -> list[Pack]:
    """Rows that share `shortest` more tokens than `trunk` stay together, in one pack or under a trunk of theirs.

    Each trunk keeps copies of the keys above it, so `shortest` doubles at each level, which keeps the levels few.
    """
    packs: list[Pack] = []
    depth, filling = trunk.end if trunk else 0, None
    starts = [at for at, row in enumerate(rows) if not at or row.shared < depth + shortest]
    for start, end in pairwise([*starts, len(rows)]):
        first, *others = alike = rows[start:end]
        size = len(first.tokens) + sum(len(row.tokens) - row.shared for row in others)
        longest = max(len(row.tokens) for row in alike)
        if size > most_held(budget, longest):
            own = Trunk(trunk, min(row.shared for row in others), first.sample)
            below = _hang(alike, budget, own, 2 * shortest)
            own.packs, filling = len(below), None
            packs += below
            continue
        longest = max(longest, filling.longest if filling else 0)
        room = most_held(budget, longest) if trunk else max(budget, longest)
        if not filling or filling.held + size - first.shared > room:
            packs.append(filling := Pack(trunk=trunk))
        for row in alike:
            filling.add(row)
    return packs


def _shared_length(first: list[int], second: list[int]) -> int:
    differences = (
        index for index, (one, other) in enumerate(zip(first, second, strict=False)) if one != other
    )
    return next(differences, min(len(first), len(second)))
