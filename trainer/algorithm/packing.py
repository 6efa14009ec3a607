"""Packs a step's calls into prefix trees, each within a token budget."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from rollouts.modeling.attention import Path, leaves
from trainer.algorithm.batch import Sample


@dataclass
class Pack:
    """One micro-batch. Loss belongs to samples and not to nodes, so identical siblings keep their advantages."""

    tokens: list[int] = field(default_factory=list)
    paths: list[Path] = field(default_factory=list)
    samples: list[Sample] = field(default_factory=list)
    """Each with the path of the same index."""

    def predictors(self) -> NDArray[np.int64]:
        """For each sampled token of each sample, the node whose logits predict it."""
        pairs = zip(self.paths, self.samples, strict=True)
        return np.concatenate([path.slots[-len(sample.call.output_ids) :] for path, sample in pairs])

    @property
    def padded_tokens(self) -> int:
        """What it costs as rows."""
        return len(rows := leaves(self.paths)) * max(map(len, rows))

    @property
    def is_chain(self) -> bool:
        return len(self.tokens) == len(self.paths[-1].slots)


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


def pack_samples(samples: Sequence[Sample], budget: int, *, branching: bool = True) -> list[Pack]:
    """Without `branching`, a model computes each pack as a padded batch of rows."""
    return pack_rows(sorted_rows(samples), budget, branching=branching)


def sorted_rows(samples: Sequence[Sample]) -> list[Row]:
    """In a tree's depth-first order."""
    rows: list[Row] = []
    for tokens, sample in sorted(((each.call.ids[:-1], each) for each in samples), key=lambda pair: pair[0]):
        rows.append(Row(tokens, _shared_length(rows[-1].tokens, tokens) if rows else 0, sample))
    return rows


def pack_rows(rows: Sequence[Row], budget: int, *, branching: bool = True) -> list[Pack]:
    """A trace that is over the budget gets a pack to itself, so at a budget of 0 each pack is one trace."""
    packs: list[Pack] = []
    for row in rows:
        tokens, shared, sample = row
        if not packs or not (
            row.fits(len(packs[-1].tokens), budget) if branching else row.fits_beside(packs[-1], budget)
        ):
            packs.append(Pack())
            shared = 0
        pack = packs[-1]
        fresh = np.arange(len(pack.tokens), len(pack.tokens) + len(tokens) - shared)
        pack.paths.append(
            Path(np.concatenate([pack.paths[-1].slots[:shared], fresh]) if shared else fresh, shared)
        )
        pack.tokens += tokens[shared:]
        pack.samples.append(sample)
    return packs


def _shared_length(first: list[int], second: list[int]) -> int:
    differences = (
        index for index, (one, other) in enumerate(zip(first, second, strict=False)) if one != other
    )
    return next(differences, min(len(first), len(second)))
