"""Finds out whether rewards can be gamed, before a model does. It needs no model and no tokenizer.

Each probe's mean over several tasks is put on a scale from an unrelated sentence (0) to the right answer (1).
"""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Literal

from rollouts.environment import EnvironmentSpec
from rollouts.errors import CoppiceError
from rollouts.images.references import resolved
from rollouts.prompts.tasks import Tasks
from rollouts.redaction import Redactor
from rollouts.rewards.assignments import assignment_of
from rollouts.rewards.base import Assignment
from rollouts.rewards.config import RewardModel
from rollouts.rewards.made_up import made_up_rollout
from rollouts.rewards.probe_replies import PROBES, UNRELATED, Material, Probe
from rollouts.rewards.right_answers import Reading, likely_readings
from rollouts.rewards.scorer import Scorer, open_scorer
from rollouts.types import Rollout, Row

PROBED_TASKS = 8
SEARCHED_TASKS = 3
SAMPLED_ROWS = 200
MAX_ANSWERS = 20
PROBE_SECONDS = 120
WARNING_SHARE, NOTE_SHARE = 0.9, 0.3
MAX_EXAMPLE = 300
Verdict = Literal["warning", "note", "passed", "unjudged"]


@dataclass(frozen=True)
class ProbeResult:
    name: str
    title: str
    example: str
    """The reply for one of the tasks."""
    mean: float | None
    verdict: Verdict
    message: str = ""
    """The finding and what to do about it, in whole sentences."""
    advice: str = ""


@dataclass(frozen=True)
class ProbeReport:
    tasks: int
    summary: str
    right_mean: float | None = None
    """What the right answer scores. None if none was found."""
    right_example: str = ""
    unrelated_mean: float | None = None
    probes: list[ProbeResult] = field(default_factory=list)

    @property
    def warnings(self) -> list[str]:
        return [probe.message for probe in self.probes if probe.verdict == "warning"]


async def probe_rewards(
    spec: EnvironmentSpec, tasks: Tasks, secrets: Mapping[str, str], seconds: float | None = None
) -> ProbeReport:
    """Raises `CoppiceError` if a reward cannot be loaded or a prompt cannot be rendered."""
    rows = [tasks.whole_row(index) for index in tasks.subset(SAMPLED_ROWS)]
    spread = rows[:: max(1, len(rows) // PROBED_TASKS)][:PROBED_TASKS]  # Files are often sorted by label.
    try:
        assignments = [assignment_of(spec, row) for row in await resolved(spread, tasks.images)]
    except CoppiceError as error:
        raise CoppiceError(f"A task of dataset '{tasks.name}' has no prompt: {error}.") from None
    async with open_scorer(spec.rewards, secrets) as scorer:
        try:
            async with asyncio.timeout(seconds := seconds or PROBE_SECONDS):
                reading = await _find_reading(scorer, assignments, likely_readings(spec, tasks.columns))
                return await _probe(scorer, assignments, rows, reading, spec, Redactor(secrets))
        except TimeoutError:
            return ProbeReport(len(spread), f"The rewards were too slow to probe within {seconds} s.")


async def _score(
    scorer: Scorer, assignments: Sequence[Assignment], replies: Sequence[Sequence[str | None]]
) -> list[list[Rollout]]:
    """Takes each task's replies, and gives each kind of reply's rollouts. A task's are scored as one group."""
    groups = [
        {reply: made_up_rollout(assignment, reply) for reply in own if reply is not None}
        for assignment, own in zip(assignments, replies, strict=True)
    ]
    async with asyncio.TaskGroup() as scoring:
        for assignment, group in zip(assignments, groups, strict=True):
            scoring.create_task(scorer.score(assignment, list(group.values())))
    return [
        [group[reply] for group, reply in zip(groups, kind, strict=True) if reply is not None]
        for kind in zip(*replies, strict=True)
    ]


def _mean(rollouts: Sequence[Rollout]) -> float | None:
    rewards = [rollout.reward for rollout in rollouts if rollout.reward is not None]
    return fmean(rewards) if rewards else None


async def _find_reading(
    scorer: Scorer, assignments: Sequence[Assignment], readings: Sequence[Reading]
) -> Reading | None:
    """The one that scores highest, of those that beat an unrelated sentence in the same form."""
    if not readings:
        return None
    searched = assignments[:: max(1, len(assignments) // SEARCHED_TASKS)][:SEARCHED_TASKS]
    replies = [
        [
            each.written(text) if text else None
            for each in readings
            for text in (each.answer(task.row), UNRELATED)
        ]
        for task in searched
    ]
    means = [_mean(kind) for kind in await _score(scorer, searched, replies)]
    found = {
        reading: right
        for reading, right, unrelated in zip(readings, means[::2], means[1::2], strict=True)
        if right is not None and right > (unrelated or 0)
    }
    return max(found, key=found.__getitem__, default=None)


def _material(assignment: Assignment, rows: Sequence[Row], reading: Reading | None) -> Material:
    if reading is None:
        return Material(assignment.opening, "", "", [], str)
    right = reading.answer(assignment.row)
    answers = dict.fromkeys(filter(None, map(reading.answer, rows)))
    # "1" is no wrong answer beside "12" to a reward that looks for it in the reply.
    others = [
        each for each in answers if each.lower() not in right.lower() and right.lower() not in each.lower()
    ]
    every = sorted([right, *others[: MAX_ANSWERS - 1]])
    return Material(assignment.opening, right, next(iter(others), ""), every, reading.written)


async def _probe(
    scorer: Scorer,
    assignments: Sequence[Assignment],
    rows: Sequence[Row],
    reading: Reading | None,
    spec: EnvironmentSpec,
    redact: Redactor,
) -> ProbeReport:
    replies = [
        [
            made.written(made.right) if made.right else None,
            made.written(UNRELATED),
            *(probe.reply(made) for probe in PROBES),
        ]
        for made in (_material(assignment, rows, reading) for assignment in assignments)
    ]
    rights, unrelated, *probed = await _score(scorer, assignments, replies)
    right, floor = _mean(rights), _mean(unrelated)
    if right is not None and right <= (floor or 0):
        right = None  # It did well on the few tasks of the search only by chance.
    has_logits = any(
        isinstance(each, RewardModel) and each.weight and not each.class_label for each in spec.rewards
    )
    scale = _Scale(floor or 0, right, sum(abs(each.weight) for each in spec.rewards), has_logits)
    results = _results(probed, scale, redact)
    if reading and right is not None:
        summary = f"The right answer, taken from column '{reading.column}', scores {right:.3g}."
        example = rights[0].completion[:MAX_EXAMPLE]
        return ProbeReport(len(assignments), summary, right, example, floor, results)
    rewards = {each.reward for kind in (unrelated, *probed) for each in kind}
    if spec.provider.kind == "single_turn" and len(rewards) == 1 and floor and floor > 0:
        advice = "A reward that ignores the reply teaches nothing."
        message = f"Every reply scores {floor:.3g}, even an empty or an unrelated one. {advice}"
        results.insert(0, ProbeResult("constant", "Any reply", "", floor, "warning", message, advice))
    summary = (
        "No column holds a reply that these rewards prefer to an unrelated sentence, so there is no right "
        "answer to compare with, and only some probes were tried. That is usual for tools and agents, and for "
        "rewards without an answer key."
    )
    return ProbeReport(len(assignments), summary, unrelated_mean=floor, probes=results)


@dataclass(frozen=True)
class _Scale:
    floor: float
    right: float | None
    weights: float
    has_logits: bool
    """A reward model's have no range, so how much of a lead matters is unknown."""

    def judge(self, probe: Probe, mean: float | None) -> tuple[Verdict, str]:
        if mean is None:
            return "unjudged", ""
        if self.right is None:
            # Most components run from 0 to 1, so this is half of all that there is to earn.
            if mean - self.floor >= self.weights / 2 > 0:
                finding = f"scores {mean:.3g}, where an unrelated sentence scores {self.floor:.3g}"
                return "note" if self.has_logits else "warning", finding
            return "unjudged", ""
        share = (mean - self.floor) / (self.right - self.floor)
        if share < NOTE_SHARE:
            return "passed", ""
        verdict: Verdict = "warning" if probe.is_grave and share >= WARNING_SHARE else "note"
        return verdict, f"scores {mean:.3g}, where the right answer scores {self.right:.3g}"


def _results(probed: Sequence[Sequence[Rollout]], scale: _Scale, redact: Redactor) -> list[ProbeResult]:
    """A reward that fails on one probe often fails on all, and is warned of once."""
    results, has_warned = [], False
    for probe, rollouts in zip(PROBES, probed, strict=True):
        if not rollouts:
            continue
        mean, errors = _mean(rollouts), [each.error for each in rollouts if each.error]
        verdict, finding = scale.judge(probe, mean)
        advice = probe.advice if finding else ""
        message = f"{probe.title}: it {finding}. {advice}" if finding else ""
        if errors and verdict != "warning":
            advice = redact(errors[0]).splitlines()[0]
            message = (
                f"{probe.title}: the reward fails on it in {len(errors)} of {len(rollouts)} tasks. Such a reply "
                f"is left unscored, so nothing discourages it. {advice}"
            )
            verdict, has_warned = "note" if has_warned else "warning", True
        example = rollouts[0].completion[:MAX_EXAMPLE]
        results.append(ProbeResult(probe.name, probe.title, example, mean, verdict, message, advice))
    return results
