"""The three questions of a run: is it moving, is it learning, is it correct?"""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from statistics import fmean, median
from typing import Literal

from django.utils import timezone

from webapp.curation.pass_rates import passed_over
from webapp.insights import rules
from webapp.insights.history import first_and_latest_evaluation, window_of
from webapp.insights.models import Finding
from webapp.insights.trends import Change, Record, between_evaluations, between_steps, values_of
from webapp.jobs.models import Status
from webapp.pages.display import duration, first_line, number, share
from webapp.runs.models import Run
from webapp.runs.models.run import AWAITS_AGENT
from webapp.trajectories.models import PENDING, Group

Tone = Literal["good", "warning", "bad", "neutral"]
OVERDUE_SECONDS, OVERDUE_STEPS = 120, 10
SIDES = {"sampling": "Sampling", "learning": "The learner", "waiting": "Tools and rewards"}
AT_REST: dict[str, tuple[Tone, str]] = {
    Status.QUEUED: ("neutral", "Not yet"),
    Status.PAUSED: ("neutral", "Paused"),
    Status.SUCCEEDED: ("good", "Finished"),
    Status.STOPPED: ("neutral", "Stopped"),
    Status.FAILED: ("bad", "No, it failed"),
}


@dataclass(frozen=True)
class Answer:
    tone: Tone
    verdict: str
    text: str
    facts: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Answers:
    moving: Answer
    learning: Answer
    correct: Answer


def answers_of(run: Run, findings: Sequence[Finding]) -> Answers:
    window, active = window_of(run), [finding for finding in findings if finding.active]
    doubts = {
        question: [each.title for each in active if each.question == question]
        for question in Finding.Question
    }
    learns = learning(window, first_and_latest_evaluation(run), doubts[Finding.Question.LEARNING])
    if (rested := passed_over(run)) is not None:
        learns.facts["Flat tasks passed over"] = number(rested)
    return Answers(
        moving(run, window.recent),
        learns,
        _nothing_scored(run, window) or correct(window, doubts[Finding.Question.CORRECT]),
    )


def moving(run: Run, steps: Sequence[Record]) -> Answer:
    pace = median(values_of(steps, "step_seconds") or [0])
    facts = {"Step time": duration(pace)} if pace else {}
    facts |= {} if run.is_supervised else bottleneck(steps)
    if run.status in AT_REST:
        text = first_line(run.error) or run.phase or f"It has done {run.step:,} step{'s' * (run.step != 1)}."
        return Answer(*AT_REST[run.status], text, facts)
    if standstill := _standstill(run):
        return Answer("warning", "No, it stands still", standstill, facts)
    if run.phase == AWAITS_AGENT:
        return Answer(
            "warning", "No, it waits for an agent", "It goes on as soon as one claims a task.", facts
        )
    if run.phase != "Training":
        return Answer("good" if steps else "neutral", "Yes" if steps else "Starting", run.phase, facts)
    stepped = run.steps.filter(step=run.step).values_list("created_at", flat=True)
    # The phase changes when loading or an evaluation ends, neither of which is the step's time.
    changed = run.events.filter(seq__gt=run.last_seq - 50, type="status").values_list("created_at", flat=True)
    since = max([*stepped, *changed, run.attempt_started_at or run.created_at])
    seconds = max(0.0, (timezone.now() - since).total_seconds())
    facts = {"In this step": duration(seconds), **facts}
    if pace and seconds > max(OVERDUE_SECONDS, OVERDUE_STEPS * pace):
        return Answer("warning", "This step is overdue", _awaited(run), facts)
    return Answer("good", "Yes", _awaited(run), facts)


def _standstill(run: Run) -> str | None:
    """What the watchdog says of the run or, since that explains more, of one of its parts."""
    for job in (*run.parts.filter(status=Status.RUNNING, run_attempt=run.attempt), run):
        with suppress(OSError):
            text = job.standstill_path.read_text(errors="replace")
            return text if job is run else f"{job}: {text}"
    return None


def bottleneck(steps: Sequence[Record]) -> dict[str, str]:
    seconds: Counter[str] = Counter()
    for step in steps:
        seconds.update(step.get("phase_seconds") or {})
    if not seconds.total():
        return {}
    side, spent = seconds.most_common(1)[0]
    # A learner that is apart from its collectors knows only that it waited for them.
    name = "The collectors" if side == "waiting" and "sampling" not in seconds else SIDES.get(side, side)
    return {"Bottleneck": f"{name}, {spent / seconds.total():.0%} of the time"}


def _awaited(run: Run) -> str:
    if run.is_supervised:
        return f"The learner is computing step {run.step + 1:,}."
    pending = run.groups.filter(status__in=PENDING).values_list("status", "version")
    playing = [version for status, version in pending if status == Group.Status.OPEN]
    ready, needed, step = len(pending) - len(playing), run.config["groups_per_step"], run.step + 1
    if ready < needed:
        return f"Step {step:,} waits for rollouts: {ready} of {needed} groups are ready, with {len(playing)} in play."
    if playing and min(playing) + run.config["max_staleness"] <= run.step:
        return f"Step {step:,} waits for a slow group, which would be too stale for any later step."
    return f"The learner is computing step {step:,}, with {len(playing)} more groups in play."


def learning(window: rules.Window, evaluations: Sequence[Record], doubts: Sequence[str]) -> Answer:
    size = min(rules.STRETCH, max(3, len(window.steps) // 3), len(window.steps) // 2)
    then, now = window.steps[:size], window.steps[len(window.steps) - size :]
    metric, title = ("loss", "Loss") if window.is_supervised else ("reward_mean", "Training reward")
    training = between_steps(values_of(then, metric), values_of(now, metric))
    held_out = between_evaluations(*evaluations) if len(evaluations) == 2 else None
    changes = {title: training, "Held-out reward": held_out}
    facts = {name: f"{number(each.before)} → {number(each.after)}" for name, each in changes.items() if each}
    if not window.is_supervised and (flat := values_of(window.recent, "flat_share")):
        facts["Flat groups"] = _with_trend(flat)
    tone, verdict, text = _progress(training, held_out, is_loss=window.is_supervised)
    if doubts and tone == "good":
        return Answer("warning", "It has, but may have stalled", f"{text} {_sentences(doubts)}", facts)
    if doubts and tone != "bad":
        return Answer("warning", "Hardly", _sentences(doubts), facts)
    return Answer(tone, verdict, text, facts)


def _progress(training: Change | None, held_out: Change | None, *, is_loss: bool) -> tuple[Tone, str, str]:
    if held_out and held_out.rose(2):
        return "good", "Yes", "Held-out reward has risen by more than its noise."
    if held_out and held_out.fell(2):
        return "bad", "No, it is getting worse", "Held-out reward is below where it began."
    if is_loss:
        return _progress_of_loss(training, is_evaluated=bool(held_out))
    if training and training.rose(3):
        text = "Training reward has risen. No held-out result confirms it."
        return "neutral" if held_out else "good", "On its training tasks", text
    if training and training.fell(3):
        return "bad", "No, it is getting worse", "Training reward is below where it began."
    if training or held_out:
        return "neutral", "No clear change", "Reward is within noise of where it began."
    return "neutral", "Too early to tell", "It takes six steps with rewards, or two evaluations."


def _progress_of_loss(loss: Change | None, *, is_evaluated: bool) -> tuple[Tone, str, str]:
    if loss and loss.fell(3):
        text = "The loss has fallen. No held-out result confirms it."
        return "neutral" if is_evaluated else "good", "On its demonstrations", text
    if loss and loss.rose(3):
        return "bad", "No, it is getting worse", "The loss is above where it began. Lower the learning rate."
    if loss or is_evaluated:
        return (
            "neutral",
            "No clear change",
            "Neither the loss nor held-out reward has moved beyond its noise.",
        )
    return "neutral", "Too early to tell", "It takes six steps, or two evaluations."


def correct(window: rules.Window, doubts: Sequence[str]) -> Answer:
    if not window.steps:
        return Answer("neutral", "Too early to tell", "Checks begin with the first step.")
    if window.is_supervised:
        return _correct_supervised(window, doubts)
    facts = {}
    if measured := [step for step in window.recent if step.get("logprob_gap") is not None]:
        gap = median(values_of(measured, "logprob_gap"))
        allowed = median(rules.allowed_gap(window, step) for step in measured)
        facts["Logprob gap"] = f"{gap:.2g}, of {allowed:.2g} allowed"
    facts["Cut off"] = _with_trend([rules.truncated_share([step]) for step in window.recent])
    if window.is_rewarded:
        facts["Unscored"] = _with_trend([rules.unscored_share([step]) for step in window.recent])
    if doubts:
        return Answer("warning", "Needs a look", _sentences(doubts), facts)
    if len(window.steps) < rules.FEWEST_STEPS:
        return Answer("neutral", "Nothing amiss so far", "Most checks need five steps.", facts)
    return Answer(
        "good", "Nothing amiss", "No check of logprobs, rollouts or rewards has an open finding.", facts
    )


def _correct_supervised(window: rules.Window, doubts: Sequence[str]) -> Answer:
    dropped = sum(values_of(window.recent, "traces_dropped"))
    facts = {
        "Tokens trained in a step": number(round(fmean(values_of(window.recent, "tokens_trained") or [0])))
    }
    if dropped:
        doubts = [*doubts, f"In the latest steps, max_trace_tokens left out {dropped:,} sequences"]
    if doubts:
        return Answer("warning", "Needs a look", _sentences(doubts), facts)
    text = "Nothing is sampled to train, so only evaluations can show overfitting."
    return Answer("good", "Nothing amiss", text, facts)


def _nothing_scored(run: Run, window: rules.Window) -> Answer | None:
    if not window.is_rewarded or rules.unscored_share(window.recent) < 1:
        return None
    error = run.rollouts.filter(reward=None).order_by("id").values_list("error", flat=True).last()
    cause = first_line(error or "Every reward component returned None.")
    return Answer(
        "bad", "No", f"No rollout has a reward. The latest cause: {cause}", correct(window, []).facts
    )


def _with_trend(shares: Sequence[float]) -> str:
    """Their mean, unless the latest steps have left it behind."""
    change = between_steps(shares[: -rules.LATEST_STEPS], shares[-rules.LATEST_STEPS :])
    if change and (change.rose(3) or change.fell(3)):
        return f"{share(change.after)}, {'up' if change.rose(3) else 'down'} from {share(change.before)}"
    return share(fmean(shares))


def _sentences(titles: Sequence[str]) -> str:
    return " ".join(f"{title}." for title in titles)
