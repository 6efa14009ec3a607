"""Counts each step's behaviours as it is stored, and makes findings of the suspect ones."""

import json
import re
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from django.db.models import TextField
from django.db.models.functions import Left

from rollouts.types import Group
from trainer.store.base import StepRecord
from webapp.environments.models import Task
from webapp.insights.behaviours import history
from webapp.insights.behaviours.counting import count, sample_of
from webapp.insights.behaviours.rising import SUSPECT
from webapp.insights.behaviours.spotting import Given
from webapp.insights.findings import harmless, keep
from webapp.insights.models import BehaviourCounts, Finding
from webapp.insights.rules import EMERGING, Symptom
from webapp.runs.models import Run, RunEnvironment
from webapp.trajectories.reading import turns_of
from webapp.trajectories.transcripts import folded

TIME_SHARE, SPARE_SECONDS = 0.03, 0.5
MOST_GIVEN_CHARS, MOST_GIVEN_TEXTS = 20_000, 12
LITERAL = re.compile(r"""([\w\])]\[|\.get\()?(["'])([^\n]{1,200}?)\2""")
MARKUP = re.compile(r"</?\w+>|\w:|\w\\?\{|##|```")


class Watcher:
    """It earns a share of each step's time, and skips steps while it has spent more than that."""

    def __init__(self) -> None:
        self.seconds_left, self.seconds_spent = SPARE_SECONDS, 0.0

    def watch(self, run: Run, record: StepRecord) -> None:
        """The caller holds the run's row."""
        earned = TIME_SHARE * (record.metrics.get("step_seconds") or 0)
        self.seconds_left = min(self.seconds_left, SPARE_SECONDS) + earned
        if run.is_supervised:
            return
        if self.seconds_left <= 0 and earned:
            # What was not looked at has not cleared.
            Finding.objects.filter(run=run, kind=EMERGING, last_step=run.step - 1).update(last_step=run.step)
            return
        began = time.perf_counter()
        try:
            with harmless(run):
                _count(run, [*record.groups, *record.replaced])
                keep(run, run.step, list(_symptoms(run)))
        finally:  # A step that is tried again has spent this too.
            self.seconds_spent += (took := time.perf_counter() - began)
            self.seconds_left -= took


def forget_after(run: Run) -> None:
    """After a rollback to `run.step`: what is left of the counts and findings is as it was then."""
    BehaviourCounts.objects.filter(run=run, last_step__gt=run.step).delete()
    with harmless(run):
        kept = set(Finding.objects.filter(run=run, kind=EMERGING).values_list("subject", flat=True))
        keep(run, run.step, [each for each in _symptoms(run) if each.subject in kept] if kept else [])


def _count(run: Run, groups: Sequence[Group]) -> None:
    sample = sample_of([group for group in groups if group.rollouts], run.step)
    normalized = run.config["advantage"].get("aggregation") == "normalize_then_sum"
    for played in run.environments.select_related("revision"):
        if own := [group for group in sample if group.environment == played.position]:
            rewards = [each.name for each in history.rewards_of(played)]
            counts = count(run.step, own, _Tasks(played, own).given, rewards, normalized=normalized)
            history.append(run, played, counts)


class _Tasks:
    def __init__(self, played: RunEnvironment, groups: Sequence[Group]) -> None:
        rows = Task.objects.filter(dataset=played.dataset_id or 0, index__in=[each.task for each in groups])
        self._rows = dict(rows.values_list("index", Left("data", MOST_GIVEN_CHARS, output_field=TextField())))
        self._asked = "\n".join(map(_asked_by, played.revision.spec["rewards"]))

    def given(self, group: Group) -> Given:
        first = group.rollouts[0]
        messages = [*(message for call in first.calls[:1] for message in call.messages[:-1]), *first.messages]
        # A prompt's worked examples are the first call's, and are given too.
        opening = len(messages) - len(first.messages)
        turns = (
            turn for at, turn in enumerate(turns_of(messages)) if at < opening or turn.role != "assistant"
        )
        told = list(dict.fromkeys(turn.text for turn in turns))[:MOST_GIVEN_TEXTS]
        tools = json.dumps([call.tools for call in first.calls[:1]], ensure_ascii=False, default=str)
        row = self._rows.get(group.task, "").replace("\\n", "\n")
        return Given.of(folded(text[:MOST_GIVEN_CHARS]) for text in (*told, tools, row, self._asked))


def _asked_by(reward: dict[str, Any]) -> str:
    """A rubric says what is wanted. In code only keys and markup do: a plain word there may be the very bug."""
    literals = LITERAL.findall(reward.get("code", ""))
    marked = (text for is_key, _, text in literals if is_key or MARKUP.search(text))
    return " ".join([reward.get("rubric", ""), *marked])


def _symptoms(run: Run) -> Iterator[Symptom]:
    """One for each reward, of its leading suspect."""
    known = {each.subject: each for each in Finding.objects.filter(run=run, kind=EMERGING, active=True)}
    told = set()
    for seen in history.behaviours_of(run):
        behaviour, reward = seen.behaviour, seen.behaviour.reward
        if behaviour.verdict != SUSPECT or not reward or reward in told:
            continue
        told.add(reward)
        earlier = known.get(reward)
        # Old steps are merged, so the onset that was found while they were apart is the better one.
        if earlier and earlier.search == seen.search and run.step - earlier.step > history.MOST_KEPT // 4:
            onset, before = earlier.evidence["onset_step"], earlier.evidence["share_before"]
            behaviour = replace(behaviour, onset_step=int(onset), share_before=before)
        parts = ", ".join(f"{each:+.2f} from `{name}`" for name, each in behaviour.push.items())
        place = f"In {seen.played.name}, the" if run.is_mixed else "The"
        yield Symptom(
            EMERGING,
            "correct",
            "components",
            behaviour.summary,
            f"The model may be exploiting the reward. {behaviour.reason} {place} mean advantage of its rollouts, "
            f"flat groups included, is {parts}.",
            f"Read some of them. If you do not want this, repair `{reward}` on the bench, and fork from "
            f"before step {behaviour.onset_step}: a later checkpoint keeps the habit.",
            {
                "onset_step": behaviour.onset_step,
                "share_before": behaviour.share_before,
                "share_now": behaviour.share_now,
                "push_share": behaviour.push_shares[reward],
                **{f"push.{name}": each for name, each in behaviour.push.items()},
            },
            subject=reward,
            search=seen.search,
        )
