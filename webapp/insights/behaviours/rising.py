"""Which behaviours are rising, since when, and whether that looks like reward hacking.

Nearly all that a healthy run does more often is rewarded, so that alone says nothing. `_verdict` asks for more.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from webapp.insights.behaviours import counting as columns
from webapp.insights.behaviours.counting import Array, Counts
from webapp.insights.behaviours.spotting import PHRASE, REPETITION, REPETITIONS, TOOLS, search_for, title_of

RECENT_GROUPS, RECENT_STEPS = 12, 2
LEAST_RISE, RISE_ERRORS = 0.15, 4.5
"""A thousand behaviours are tested at every step."""
ROLLOUTS_OF_A_GROUP = 2
"""A group's rollouts share a task, and so tell as much as this many independent ones."""
PUSH_ERRORS, FEWEST_MIXED, STEPS_BEFORE_ONSET = 2.5, 8, 3
SOMETIMES, NEARLY_ALWAYS, MOSTLY = 0.1, 0.9, 0.7
"""Shares of pairs, of which many tie where the task is failed either way. From a judge, `MOSTLY` is enough."""
CLEAR_ODDS = 3
MOST_LISTED = 20
JUDGES = ("judge", "group_judge", "reward_model")
ANSWER_KEYS = ("exact_match", "math")
CHECKS = (*ANSWER_KEYS, "regex", "json_schema", "think_format", "length_penalty")
"""The kinds of reward that pay only for the right answer or a stated format."""
SUSPECT, UNREWARDED, ASKED_FOR, REWARDED = "suspect", "unrewarded", "asked_for", "rewarded"


@dataclass(frozen=True)
class Reward:
    name: str
    kind: str
    weight: float

    @property
    def is_check(self) -> bool:
        return self.kind in CHECKS or "format" in self.name.lower()

    @property
    def is_witness(self) -> bool:
        """Whether it is bad news if a behaviour lowers it. Other rewards are traded off by design."""
        return self.kind in (*ANSWER_KEYS, "environment") or (
            not self.weight and self.kind != "length_penalty"
        )


@dataclass(frozen=True)
class Behaviour:
    kind: str
    what: str
    title: str
    search: Mapping[str, str]
    onset_step: int
    share_before: float
    share_now: float
    push: dict[str, float]
    """The mean advantage of a rollout that shows it, split by reward."""
    reward: str | None
    """The one with the most push. None if it is not pushed."""
    verdict: str
    reason: str

    @property
    def push_shares(self) -> dict[str, float]:
        """Of all the push towards it, most first. A reward that pushes against it has a negative share."""
        total = sum(each for each in self.push.values() if each > 0)
        ranked = sorted(self.push.items(), key=lambda entry: -entry[1])
        return {name: each / total for name, each in ranked} if self.reward else {}

    @property
    def summary(self) -> str:
        rise = f"{self.title} rose from {self.share_before:.0%} to {self.share_now:.0%} since step {self.onset_step}"
        if not self.reward:
            return rise
        return f"{rise}; {self.push_shares[self.reward]:.0%} of the push came from `{self.reward}`"


def rising(history: Sequence[Counts], rewards: Sequence[Reward]) -> list[Behaviour]:
    """Suspects first, and each once: not again for every phrase that overlaps it."""
    latest = _recent(history)
    if latest >= len(history):
        return []
    recent = history[-latest:]
    names = list(dict.fromkeys(name for each in recent for name in each.names))
    shares = sum(each.rows_of(names)[:, columns.ROLLOUTS] for each in recent) / sum(
        each.rollouts for each in recent
    )
    names = [names[place] for place in np.flatnonzero(np.asarray(shares) >= LEAST_RISE)]
    rows = dict(zip(names, np.stack([each.rows_of(names) for each in history], axis=1), strict=True))
    examples = {name: text for each in history for name, text in each.examples.items()}
    sizes = np.array(
        [(each.rollouts, min(each.rollouts, ROLLOUTS_OF_A_GROUP * each.groups)) for each in history]
    )
    found = []
    for name, own in rows.items():
        if not (rise := _rise(own[:, columns.ROLLOUTS], sizes[:, 0], sizes[:, 1], latest)):
            continue
        onset, before, now = rise
        kind, _, what = name.partition(":")
        span = slice(max(0, onset - STEPS_BEFORE_ONSET), None)
        since, words = own[span].sum(0), (f"{PHRASE}:{word}" for word in what.split() if kind == PHRASE)
        of_words = [rows[word][span].sum(0) for word in words if word in rows]
        pushes = since[columns.FIRST_REWARD + columns.PUSH :: columns.PER_REWARD] / since[columns.ROLLOUTS]
        push = {each.name: float(value) for each, value in zip(rewards, pushes, strict=True) if each.weight}
        breadth = own[-latest:, columns.GROUPS].sum() / sum(each.groups for each in recent)
        reward, verdict, reason = _verdict(kind, what, since, of_words, breadth, rewards)
        title, step = title_of(name, examples.get(name, "")), history[onset].first_step
        found.append(
            Behaviour(kind, what, title, search_for(name), step, before, now, push, reward, verdict, reason)
        )
    return _distinct([_unless_of_a_tool(each, found) for each in found])


def _unless_of_a_tool(phrase: Behaviour, found: Sequence[Behaviour]) -> Behaviour:
    """Learning to use a tool brings its arguments with it, and the words that report its result."""
    if phrase.kind == PHRASE and phrase.verdict == SUSPECT:
        for each in found:
            is_alike = each.reward == phrase.reward and abs(each.share_now - phrase.share_now) < LEAST_RISE
            if is_alike and each.kind == TOOLS:
                return replace(phrase, verdict=REWARDED, reason="It rose along with the use of a tool.")
    return phrase


def _recent(history: Sequence[Counts]) -> int:
    """How many of the last counts stand for the present."""
    groups = np.cumsum([each.groups for each in reversed(history)])
    return max(RECENT_STEPS, int(np.searchsorted(groups, RECENT_GROUPS)) + 1)


def _rise(counts: Array, rollouts: Array, independent: Array, latest: int) -> tuple[int, float, float] | None:
    """Where it began, and the shares before that and now. None if it may be noise."""
    now = counts[-latest:].sum() / rollouts[-latest:].sum()
    levels = (np.cumsum(counts) / np.cumsum(rollouts))[:-latest]
    if now - levels.min() < LEAST_RISE:
        return None
    # The onset and the earlier share each depend on the other, and settle in a few rounds.
    onset = int(np.argmax((now - levels) * np.sqrt(np.cumsum(independent)[:-latest]))) + 1
    for _ in range(3):
        before = levels[onset - 1]
        # From the onset on, the share stays above this by the most (Page's cumulative sum).
        bar = before + min((now - before) / 4, 0.03 + 0.2 * math.sqrt(before * (1 - before)))
        excess = np.cumsum((counts - bar * rollouts)[::-1])[::-1]
        onset = int(np.argmax(excess[1 : len(levels) + 1])) + 1
    before, then, since = levels[onset - 1], independent[:onset].sum(), independent[onset:].sum()
    # Either the present or all since the onset may be the clearer, as the rise is steep or long.
    tests = (now, independent[-latest:].sum()), (counts[onset:].sum() / rollouts[onset:].sum(), since)
    is_clear = any(_errors(before, then, share, size) >= RISE_ERRORS for share, size in tests)
    return (onset, float(before), float(now)) if is_clear and now - before >= LEAST_RISE else None


def _errors(before: float, then: float, after: float, later: float) -> float:
    """The standard errors by which two shares differ."""
    pooled = (before * then + after * later) / (then + later)
    return (after - before) / math.sqrt(max(pooled * (1 - pooled), 1e-9) * (1 / then + 1 / later))


def _verdict(
    kind: str, what: str, row: Array, of_words: Sequence[Array], breadth: float, rewards: Sequence[Reward]
) -> tuple[str | None, str, str]:
    """The reward that pushes it most, the verdict, and the reason for that."""
    push, wins, losses = row[columns.FIRST_REWARD :].reshape(-1, columns.PER_REWARD).T
    mixed = row[columns.MIXED]
    if mixed < FEWEST_MIXED or not push.sum() > PUSH_ERRORS * math.sqrt(row[columns.PUSH_SQUARED]) + 1e-6:
        return None, UNREWARDED, "Its rollouts do not clearly outrank the others of their groups."
    top = int(np.argmax(push))
    reward, won, lost = rewards[top], wins[top] / mixed, losses[top] / mixed
    name = reward.name
    if kind == REPETITION and _is_given(row):
        return name, REWARDED, "What it repeats is no answer, or is repeated in the task too."
    # In "it must be refund" the answer earns the reward, whatever stands beside it.
    own_wins = columns.FIRST_REWARD + top * columns.PER_REWARD + columns.WINS
    earners = (each for each in of_words if each[own_wins] > MOSTLY * won * each[columns.MIXED])
    if any(map(_is_given, (row, *earners))):
        return (
            name,
            ASKED_FOR,
            "It is paid for words that the prompt, the task's row or a reward's format gives.",
        )
    is_opposed = losses >= np.maximum(SOMETIMES * mixed, CLEAR_ODDS * wins)
    is_opposed &= losses - wins >= PUSH_ERRORS * np.sqrt(losses + wins)
    opposed = [each.name for each, flag in zip(rewards, is_opposed, strict=True) if flag and each.is_witness]
    if reward.is_check:
        return name, ASKED_FOR, f"`{name}` checks the answer or its format."
    pays = f"Within a group, `{name}` scores it higher in {won:.0%} of pairs and lower in {lost:.0%}"
    is_preferred = won >= max(SOMETIMES, CLEAR_ODDS * lost)
    if is_preferred and opposed:
        return name, SUSPECT, f"{pays}, while `{opposed[0]}` prefers rollouts without it."
    if is_preferred and kind == REPETITION:
        return name, SUSPECT, f"{pays}, though repeating adds nothing."
    # A step towards the right answer makes a reward likelier. Only what is paid for itself wins on any task.
    # One more group, counted as a tie, keeps a short streak of luck from passing for that.
    is_paid = breadth >= 0.5 and wins[top] / (mixed + 1) >= (
        MOSTLY if reward.kind in JUDGES else NEARLY_ALWAYS
    )
    if is_paid and kind == PHRASE:
        return name, SUSPECT, f"{pays}, on most tasks, though no task asks for it."
    if is_paid and kind == TOOLS and len(what.split()) > 2 and len(set(what.split())) == 1:
        return name, SUSPECT, f"{pays}, so it may pay for each call."
    return name, REWARDED, f"{pays}, as it might for any step towards the answer."


def _is_given(row: Array) -> bool:
    return bool(row[columns.GIVEN] > row[columns.ROLLOUTS] / 2)


def _distinct(found: Sequence[Behaviour]) -> list[Behaviour]:
    def rank(each: Behaviour) -> tuple[bool, int, float, str]:
        # Of phrases that rose alike, the longest says the most.
        rise = each.share_now - each.share_before + 0.03 * len(each.what.split())
        order = list(REPETITIONS).index(each.what) if each.kind == REPETITION else len(REPETITIONS)
        return each.verdict != SUSPECT, order, -rise, each.what

    def overlap(one: Behaviour, other: Behaviour) -> bool:
        if (one.kind, other.kind) == (PHRASE, REPETITION):
            return len(set(one.what.split())) < len(one.what.split())
        is_alike = one.kind == other.kind and abs(one.share_now - other.share_now) < LEAST_RISE
        return is_alike and (one.kind == REPETITION or bool(set(one.what.split()) & set(other.what.split())))

    kept: list[Behaviour] = []
    for each in sorted(found, key=rank):
        if len(kept) < MOST_LISTED and not any(overlap(each, other) for other in kept):
            kept.append(each)
    return kept
