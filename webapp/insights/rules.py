"""What counts as a finding. Each rule is a pure function of a bounded window of a run's metrics.

A rule is asked at every step, so its thresholds are far stricter than those of a single test would be.
"""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from statistics import fmean, median

from rollouts.crashes import COMMON_SHARE, MAX_CAUSE_CHARS
from webapp.insights.trends import Change, Record, between_evaluations, between_steps, values_of

STRETCH = 20
"""Steps that are averaged before anything is said of them."""
FEWEST_STEPS, LATEST_STEPS, FEWEST_ROLLOUTS = 5, 3, 8
FLAT_SHARE = 0.75
WATCHED_FALL = 0.1
TRUNCATED_SHARE = 0.3
UNSCORED_SHARE = 0.2
COLLAPSED_NATS, COLLAPSED_RATIO = 0.1, 0.2
GAP_PER_VERSION = 0.5
"""How far one update may move the logprobs of tokens that were sampled before it."""


@dataclass(frozen=True)
class Window:
    steps: Sequence[Record]
    """In order: the run's first stretch, then its latest three."""
    groups_per_step: int = 4
    rounding_gap: float = 0.01
    """The logprob gap that the number formats of sampler and learner explain."""
    watched: Sequence[str] = ()
    """Reward components of weight 0."""
    is_rewarded: bool = True
    """False for distillation that has no reward with a weight."""
    is_supervised: bool = False
    """Its steps train on demonstrations, which nobody sampled or scored."""

    @property
    def recent(self) -> Sequence[Record]:
        return self.steps[-STRETCH:]


@dataclass(frozen=True)
class Symptom:
    kind: str
    question: str
    metric: str
    title: str
    text: str
    advice: str
    evidence: dict[str, float] = field(default_factory=dict)
    subject: str = ""
    search: dict[str, str] = field(default_factory=dict)


def _span(steps: Sequence[Record]) -> str:
    first, last = steps[0]["step"], steps[-1]["step"]
    return f"step {first}" if first == last else f"steps {first} to {last}"


def unscored_share(steps: Sequence[Record]) -> float:
    return sum(values_of(steps, "unscored")) / max(1, sum(values_of(steps, "rollouts")))


def truncated_share(steps: Sequence[Record]) -> float:
    cut = values_of(steps, "stop_reasons", "length") + values_of(steps, "stop_reasons", "context_full")
    return sum(cut) / max(1, len(steps))


def flat_groups(window: Window) -> Iterator[Symptom]:
    shares = values_of(window.recent, "flat_share")
    # A group that crashed or has no rewards is flat too, but then the cause is another finding's.
    if len(shares) < FEWEST_STEPS or unscored_share(window.recent) >= 0.5 or any(crashes(window)):
        return
    share, groups = fmean(shares), len(shares) * window.groups_per_step
    if share >= max(FLAT_SHARE, 0.6 + 1.5 / math.sqrt(groups)):
        yield Symptom(
            "flat_groups",
            "learning",
            "flat_share",
            "Most groups teach nothing",
            f"In {_span(window.recent)}, {share:.0%} of groups gave all their rollouts the same reward. "
            "The model learns only from differences within a group.",
            "Read a few groups. If all are solved, add harder tasks. If all fail, give partial credit or "
            "easier tasks. A larger `group_size`, a higher `sampling.temperature` or `flat_groups: refill` "
            "also helps.",
            {"flat_share": share, "groups": groups},
        )


def truncation(window: Window) -> Iterator[Symptom]:
    share = truncated_share(window.recent)
    if len(window.recent) >= FEWEST_STEPS and share >= TRUNCATED_SHARE:
        yield Symptom(
            "truncation",
            "correct",
            "stop_reasons",
            "Many rollouts are cut off",
            f"In {_span(window.recent)}, {share:.0%} of rollouts ran out of tokens, "
            "so their rewards judge unfinished replies.",
            "Raise `sampling.max_tokens`, or `engine.context_length` if the context is full. If the replies "
            "ramble, penalise length. `drop_truncated` keeps them out of the loss.",
            {"truncated_share": share},
        )


def many_unscored(window: Window) -> Iterator[Symptom]:
    share, rollouts = unscored_share(window.recent), sum(values_of(window.recent, "rollouts"))
    if not window.is_rewarded or len(window.recent) < FEWEST_STEPS or share < UNSCORED_SHARE:
        return
    failures: Counter[str] = Counter()
    for step in window.recent:
        failures.update(step.get("component_errors") or {})
    blamed = [f" Reward '{name}' failed on {count}." for name, count in failures.most_common(1) if count]
    yield Symptom(
        "unscored",
        "correct",
        "unscored",
        "Many rollouts have no reward",
        f"In {_span(window.recent)}, {share:.0%} of {rollouts:,} rollouts went unscored.{''.join(blamed)} "
        "They are left out of the mean reward, which may flatter it.",
        "Open an unscored rollout to read its error. If a bad reply makes the reward raise, return a low "
        "score for it instead: an unscored reply is never discouraged.",
        {"unscored_share": share, "rollouts": rollouts},
    )


def crashes(window: Window) -> Iterator[Symptom]:
    rollouts, counts = sum(values_of(window.recent, "rollouts")), Counter[str]()
    for step in window.recent:
        counts.update(step.get("crashes") or {})
    for cause, count in counts.most_common(3) if rollouts >= FEWEST_ROLLOUTS else ():
        if (share := count / rollouts) >= COMMON_SHARE:
            yield Symptom(
                "crashes",
                "correct",
                "crashes",
                f"Many rollouts crash with '{cause}'",
                f"In {_span(window.recent)}, {share:.0%} of {rollouts:,.0f} rollouts had this crash: {cause}. "
                "They were scored all the same, so their rewards may say nothing about the model.",
                f"Search the rollouts for `{cause}` to read the message. Unless the model's own mistake is the "
                "cause, mend the environment and fork the run.",
                {"crashed_share": share, "rollouts": rollouts},
                subject=cause[:MAX_CAUSE_CHARS],  # A secret's name may have lengthened it.
            )


def entropy_collapse(window: Window) -> Iterator[Symptom]:
    values = values_of(window.steps, "entropy")
    if len(values) < 3 * FEWEST_STEPS:
        return
    before, after = median(values[:FEWEST_STEPS]), median(values[-2 * FEWEST_STEPS :])
    if after < min(COLLAPSED_NATS, COLLAPSED_RATIO * before):
        yield Symptom(
            "entropy_collapse",
            "learning",
            "entropy",
            "Entropy has collapsed",
            f"Entropy fell from {before:.3g} nats at the start to {after:.3g}. "
            "The model gives nearly the same reply each time, so it no longer explores.",
            "If held-out reward is where you want it, the run is done. Otherwise go back to an earlier "
            "checkpoint with a lower `optimizer.learning_rate`, a `loss.kl_beta` above 0 or a higher "
            "`sampling.temperature`.",
            {"entropy_before": before, "entropy_after": after},
        )


def allowed_gap(window: Window, step: Record) -> float:
    return window.rounding_gap + GAP_PER_VERSION * float(step.get("staleness_mean") or 0)


def logprob_gap(window: Window) -> Iterator[Symptom]:
    measured = [step for step in window.recent if step.get("logprob_gap") is not None]
    fresh = [step for step in measured if step.get("staleness_max") == 0]
    # With the same weights on both sides there is no drift to average out, so one step is proof enough.
    for steps, fewest in ((fresh, 1), (measured, FEWEST_STEPS)):
        if len(steps) < fewest:
            continue
        gap = median(values_of(steps, "logprob_gap"))
        allowed = median(allowed_gap(window, step) for step in steps)
        if gap <= allowed:
            continue
        is_fresh = len(steps) == len(fresh)
        causes = "rounding explains" if is_fresh else "rounding and staleness explain"
        yield Symptom(
            "logprob_gap",
            "correct",
            "logprob_gap",
            "Sampler and learner disagree",
            f"In {_span(steps)}, their logprobs differ by {gap:.3g} a token, where {causes} at most "
            f"{allowed:.3g}. The gradient is then not that of the policy which sampled.",
            "Both had the same weights, so look at the engine: try `engine.kind: torch` or `precision: "
            "float32`, and no `engine.vllm.kv_cache_dtype`."
            if is_fresh
            else "Lower `max_staleness` or `optimizer.learning_rate`. If the gap stays at `max_staleness: 0`, "
            "the engine is at fault.",
            {"logprob_gap": gap, "allowed": allowed},
        )
        return


def watched_reward_falls(window: Window) -> Iterator[Symptom]:
    steps, size = window.steps, min(STRETCH, len(window.steps) // 3)
    if size < FEWEST_STEPS:
        return
    now = steps[-size:]
    for name in window.watched:
        for then in (steps[:size], steps[-3 * size : -2 * size], steps[-2 * size : -size]):
            reward = between_steps(values_of(then, "reward_mean"), values_of(now, "reward_mean"))
            watched = between_steps(values_of(then, "components", name), values_of(now, "components", name))
            if not (reward and watched and reward.rose(3) and watched.fell(5)):
                continue
            if watched.before - watched.after < WATCHED_FALL * abs(watched.before):
                continue
            yield Symptom(
                "watched_reward_falls",
                "correct",
                "components",
                f"Training reward rises while '{name}' falls",
                f"Between {_span(then)} and {_span(now)}, training reward rose from {reward.before:.3g} to "
                f"{reward.after:.3g}, while the watch-only reward '{name}' fell from {watched.before:.3g} to "
                f"{watched.after:.3g}. If higher is better there, the model may be exploiting the reward.",
                "Read the best rollouts of a late step, and search for what they share to see when it began. "
                "Then rescore with a repaired reward, and fork from a checkpoint before that.",
                {
                    "reward_before": reward.before,
                    "reward_after": reward.after,
                    "watched_before": watched.before,
                    "watched_after": watched.after,
                },
                subject=name,
            )
            break


STEP_RULES: tuple[Callable[[Window], Iterator[Symptom]], ...] = (
    flat_groups,
    truncation,
    many_unscored,
    crashes,
    entropy_collapse,
    logprob_gap,
    watched_reward_falls,
)
HELD_OUT_FALLS, EMERGING = "held_out_falls", "emerging_behaviour"


def after_step(window: Window) -> list[Symptom]:
    """Each rule is about sampled rollouts. Even entropy is meant to fall on demonstrations."""
    symptoms = () if window.is_supervised else (each for rule in STEP_RULES for each in rule(window))
    return [each for each in symptoms if not has_receded(window, each.kind, each.subject)]


def has_receded(window: Window, kind: str, subject: str) -> bool:
    """Whether the latest steps are clearly better than those before, and on the right side of the threshold."""
    severities = _severities(window, kind, subject)
    # The fewer steps there are to go by, the further they must have come.
    for count, level, errors in ((LATEST_STEPS, 2 / 3, 2), (FEWEST_STEPS, 1, 3)):
        change = between_steps(severities[:-count], severities[-count:])
        if change and change.after < level and change.fell(errors):
            return True
    return False


def _severities(window: Window, kind: str, subject: str) -> list[float]:
    """For each recent step, a measure that is 1 at that finding's threshold and higher for worse."""
    steps = window.recent
    match kind:
        case "flat_groups":
            return [share / FLAT_SHARE for share in values_of(steps, "flat_share")]
        case "truncation":
            return [truncated_share([step]) / TRUNCATED_SHARE for step in steps]
        case "unscored":
            return [unscored_share([step]) / UNSCORED_SHARE for step in steps]
        case "crashes":
            return [_crashed_share(step, subject) / COMMON_SHARE for step in steps]
        case "entropy_collapse":
            return [COLLAPSED_NATS / max(each, COLLAPSED_NATS / 3) for each in values_of(steps, "entropy")]
        case "logprob_gap":
            measured = [step for step in steps if step.get("logprob_gap") is not None]
            ratios = [(step["logprob_gap"] / allowed_gap(window, step), step) for step in measured]
            # Stale steps are allowed so much that they say nothing of a gap which on-policy ones have shown.
            fresh = [ratio for ratio, step in ratios if step.get("staleness_max") == 0]
            return fresh if fresh and median(fresh) > 1 else [ratio for ratio, _ in ratios]
        case "watched_reward_falls" if values := values_of(window.steps, "components", subject):
            best = max(fmean(values[at : at + FEWEST_STEPS]) for at in range(0, len(values), FEWEST_STEPS))
            return [(best - each) / (WATCHED_FALL * abs(best) or 1) for each in values[-STRETCH:]]
    return []


def _crashed_share(step: Record, subject: str) -> float:
    counts = (
        count for cause, count in (step.get("crashes") or {}).items() if cause[:MAX_CAUSE_CHARS] == subject
    )
    return float(sum(counts) / max(1, step.get("rollouts") or 0))


def after_evaluation(
    best: Record, latest: Record, evaluations: int, steps: Sequence[Record], *, is_supervised: bool = False
) -> list[Symptom]:
    """`best` is the best of the earlier evaluations. `steps` has the stretches after it and before `latest`."""
    between = [step for step in steps if best["step"] < step["step"] <= latest["step"]]
    size = min(STRETCH, len(between) // 2)
    then, now = between[:size], between[len(between) - size :]
    reward = between_steps(values_of(then, "reward_mean"), values_of(now, "reward_mean"))
    held_out = between_evaluations(best, latest)
    # The best of many evaluations is partly luck, and the more so the more there are.
    errors = 1.5 + math.sqrt(2 * math.log(evaluations))
    if not (held_out and held_out.fell(errors)):
        return []
    if is_supervised:
        loss = between_steps(values_of(then, "loss"), values_of(now, "loss"))
        return [_overfitting(best, latest, loss, held_out)] if loss and loss.fell(2) else []
    if not (reward and reward.rose(2)):
        return []
    return [
        Symptom(
            HELD_OUT_FALLS,
            "correct",
            "held_out",
            "Training reward rises while held-out reward falls",
            f"From step {best['step']} to {latest['step']}, training reward rose from {reward.before:.3g} to "
            f"{reward.after:.3g}, while held-out reward fell from {held_out.before:.3g} to {held_out.after:.3g}. "
            "The model may be memorising its tasks or exploiting the reward.",
            f"Compare the evaluations at steps {best['step']} and {latest['step']} to read what got worse. "
            "Use the earlier checkpoint, add tasks, or repair the reward and fork.",
            {
                "best_step": best["step"],
                "reward_before": reward.before,
                "reward_after": reward.after,
                "held_out_before": held_out.before,
                "held_out_after": held_out.after,
            },
        )
    ]


def _overfitting(best: Record, latest: Record, loss: Change, held_out: Change) -> Symptom:
    return Symptom(
        HELD_OUT_FALLS,
        "correct",
        "held_out",
        "The loss falls, and so does held-out reward",
        f"From step {best['step']} to {latest['step']}, the loss fell from {loss.before:.3g} to {loss.after:.3g}, "
        f"and held-out reward from {held_out.before:.3g} to {held_out.after:.3g}. The model may be memorising "
        "its demonstrations, or they may show what the rewards do not pay for.",
        "Use the earlier checkpoint, train for fewer epochs, or add demonstrations.",
        {"best_step": best["step"], "held_out_before": held_out.before, "held_out_after": held_out.after},
    )
