"""How often a step's rollouts show each behaviour, and what each reward made of it.

Counts add up, so that a run's history can be kept at a fixed size.
"""

import random
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from rollouts.types import Group, Rollout
from trainer.algorithm.advantages import EPSILON
from webapp.insights.behaviours.spotting import PHRASE, Given, Spotted, spotted_in

MOST_GROUPS, MOST_OF_A_GROUP, MOST_CHARS, FEWEST_GROUPS = 32, 32, 300_000, 4
MOST_SECONDS = 2
"""Of reading, whatever the text: the step's transaction is open meanwhile, and is ended if it idles."""
MOST_PHRASES, MOST_OTHERS, LONGEST_EXAMPLE = 1000, 300, 60
Array = NDArray[np.float64]

# A behaviour's row: these five, then `PER_REWARD` columns for each reward component.
ROLLOUTS, GROUPS, GIVEN, MIXED, PUSH_SQUARED, FIRST_REWARD = range(6)
"""Rollouts and groups that show it; rollouts whose task gave it; groups in which only some show it; and the sum
over groups of its squared advantage, which is the noise of its push."""
PUSH, WINS, LOSSES, PER_REWARD = range(4)
"""The component's part of those rollouts' advantages; and, summed over groups, the share of pairs of a rollout with it
and one without in which the component prefers the first, or the second."""


@dataclass(frozen=True)
class Counts:
    first_step: int
    last_step: int
    rollouts: int
    groups: int
    names: list[str]
    rows: Array
    floor: int = 0
    """A behaviour that is not named was in at most so many rollouts."""
    examples: dict[str, str] = field(default_factory=dict)
    """The commonest instance of each repetition."""

    @cached_property
    def _places(self) -> dict[str, int]:
        return {name: place for place, name in enumerate(self.names)}

    def rows_of(self, names: Sequence[str]) -> Array:
        """One that is not named is taken to be as common as it may have been, so that no rise is made up."""
        unnamed = np.zeros((1, self.rows.shape[1]))
        unnamed[0, ROLLOUTS] = self.floor
        return np.vstack([self.rows, unnamed])[[self._places.get(name, -1) for name in names]]

    def followed_by(self, later: "Counts") -> "Counts":
        names = list(dict.fromkeys([*self.names, *later.names]))
        rows = self.rows_of(names) + later.rows_of(names)
        kept, floor = _commonest(dict(zip(names, rows[:, ROLLOUTS], strict=True)))
        places = {name: place for place, name in enumerate(names)}
        return Counts(
            self.first_step,
            later.last_step,
            self.rollouts + later.rollouts,
            self.groups + later.groups,
            kept,
            rows[[places[name] for name in kept]],
            max(floor, self.floor + later.floor),
            self.examples | later.examples,
        )


def sample_of(groups: Sequence[Group], step: int) -> list[Group]:
    """In random order, since those that finished first are the shortest."""
    return random.Random(step).sample(groups, min(len(groups), MOST_GROUPS))


def count(
    step: int,
    groups: Sequence[Group],
    given_for: Callable[[Group], Given],
    rewards: Sequence[str],
    *,
    normalized: bool,
) -> Counts:
    """Of as many of the groups as `MOST_CHARS` and `MOST_SECONDS` allow. `normalized` is for `normalize_then_sum`."""
    read: list[tuple[Group, list[Spotted]]] = []
    characters, deadline = 0, time.monotonic() + MOST_SECONDS
    for group in groups:
        read.append((group, [spotted_in(each) for each in group.rollouts[:MOST_OF_A_GROUP]]))
        characters += sum(each.characters for each in read[-1][1])
        if (characters >= MOST_CHARS and len(read) >= FEWEST_GROUPS) or time.monotonic() >= deadline:
            break
    spotted = [each for _, own in read for each in own]
    names, floor = _commonest(Counter(name for each in spotted for name in each.names))
    places = {name: place for place, name in enumerate(names)}
    rows = np.zeros((len(names), FIRST_REWARD + PER_REWARD * len(rewards)))
    for group, own in read:
        shows = np.zeros((len(names), len(own)))
        for index, each in enumerate(own):
            shows[[places[name] for name in each.names & places.keys()], index] = 1
        rows += _rows_of_group(shows, group.rollouts, rewards, normalized)
        rows[:, GIVEN] += _given(names, shows, own, given_for(group))
    return Counts(step, step, len(spotted), len(read), names, rows, floor, _examples(spotted))


def _commonest(counts: dict[str, float] | Counter[str]) -> tuple[list[str], int]:
    """And the highest count among the rest. Phrases are many, and must not crowd the others out."""
    ranked = sorted(counts, key=lambda name: (-counts[name], name))
    phrases = [name for name in ranked if name.startswith(PHRASE)]
    others = [name for name in ranked if not name.startswith(PHRASE)]
    dropped = phrases[MOST_PHRASES:][:1] + others[MOST_OTHERS:][:1]
    return phrases[:MOST_PHRASES] + others[:MOST_OTHERS], int(
        max((counts[name] for name in dropped), default=0)
    )


def _rows_of_group(shows: Array, group: Sequence[Rollout], rewards: Sequence[str], normalized: bool) -> Array:
    """`shows` has a row for each behaviour, and a column for each of the group's first rollouts."""
    size = shows.shape[1]
    values = np.array([[_value(each, name) for name in rewards] for each in group]).reshape(
        len(group), len(rewards)
    )
    parts = advantage_by_reward(group, values, rewards, normalized=normalized)[:size]
    scored = np.array([each.reward is not None for each in group[:size]])
    having, lacking = shows * scored, (1 - shows) * scored
    pairs = having.sum(1) * lacking.sum(1)
    # Whatever ends a reply goes with a better reward than being cut off does, and that proves nothing.
    cut = np.array([each.truncated for each in group[:size]])
    is_fair = ~np.outer(~cut, cut)
    columns = [shows.sum(1), shows.any(1), np.zeros(len(shows)), pairs > 0, (shows @ parts.sum(1)) ** 2]
    for own, part in zip(values[:size].T, parts.T, strict=True):
        preferred = (np.greater.outer(own, own) & is_fair, np.less.outer(own, own))
        columns += [
            shows @ part,
            *(((having @ each) * lacking).sum(1) / np.maximum(pairs, 1) for each in preferred),
        ]
    return np.column_stack(columns)


def _value(rollout: Rollout, reward: str) -> float:
    score = rollout.scores.get(reward)
    return np.nan if rollout.reward is None or score is None or score.value is None else score.value


def advantage_by_reward(
    group: Sequence[Rollout], values: Array, rewards: Sequence[str], *, normalized: bool
) -> Array:
    """A row for each rollout, which adds up to its advantage. `values` has NaN where a reward gave none.

    Whatever the baseline and the scale, a group's advantages are one multiple of its centred totals.
    """
    scored = np.array([each.reward is not None for each in group])
    weights = {name: score.weight for each in group for name, score in each.scores.items()}
    terms = np.zeros(values.shape)
    with np.errstate(all="ignore"):  # Rewards may be any floats.
        for column, name in enumerate(rewards):
            own = values[:, column]
            if normalized and len(known := own[~np.isnan(own)]) > 1:
                own = (own - known.mean()) / (known.std(ddof=1) + EPSILON)
            elif normalized:
                continue
            terms[:, column] = weights.get(name, 0) * np.nan_to_num(own)
        terms = (terms - terms.sum(0) / max(1, scored.sum())) * scored[:, None]
        totals, advantages = terms.sum(1), np.array([each.advantage or 0.0 for each in group])
        parts: Array = terms * (advantages @ totals) / (totals @ totals)
    return parts if np.isfinite(parts).all() else np.zeros(values.shape)


def _given(names: Sequence[str], shows: Array, spotted: Sequence[Spotted], given: Given) -> Array:
    counts = shows.sum(1)
    for place in map(int, np.flatnonzero(counts)):
        kind, _, what = (name := names[place]).partition(":")
        if kind == PHRASE:
            counts[place] *= given.has_phrase(what)
        else:
            found = (each.repetitions[name] for each in spotted if name in each.repetitions)
            counts[place] = sum(given.has_repetition(what, each) for each in found)
    return np.asarray(counts)


def _examples(spotted: Sequence[Spotted]) -> dict[str, str]:
    seen = Counter((name, found[1]) for each in spotted for name, found in each.repetitions.items())
    commonest = {name: text for (name, text), _ in reversed(seen.most_common())}
    return {name: text[:LONGEST_EXAMPLE] for name, text in commonest.items()}
