"""What the preflight's real groups say about the environment and its rewards."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from rollouts.crashes import COMMON_SHARE, MAX_CAUSES, crash_counts
from rollouts.images.content import text_of
from rollouts.types import Group, Rollout
from trainer.algorithm.advantages import is_flat, spread
from trainer.config import RunConfig
from trainer.metrics.early_stopping import causes
from trainer.metrics.summaries import mean
from trainer.preflight.report import Check, Problem, counted, excerpt, failure, judged

FLAT_SHARE = 0.75
TRUNCATED_SHARE = 0.25
SHOWN_GROUPS = 8
SHOWN_ROLLOUTS = 8
SHOWN_REPLY = 600


def check_environment(groups: Sequence[Group], tasks: int, held_out: int) -> Check:
    rollouts = [rollout for group in groups for rollout in group.rollouts]
    faults = Counter(each.error or "" for each in rollouts if _is_faulty(each))
    retries, findings = sum(each.retries for each in rollouts), []
    if faults:
        cause, _, detail = faults.most_common(1)[0][0].partition("\n")
        findings.append(
            Problem(
                "failed" if 2 * faults.total() > len(rollouts) else "warning",
                f"{faults.total()} of {counted(len(rollouts), 'rollout')} did not finish. {excerpt(cause)}",
                "Check the provider's settings and its server, or raise the environment's `rollout_timeout`.",
                excerpt(detail),
            )
        )
    elif retries:
        problem = f"Faults made it play rollouts again {counted(retries, 'time')}."
        findings.append(Problem("warning", problem, "Check its server, or lower its `max_concurrency`."))
    findings += _crashes(rollouts)
    summary = f"It starts, with {counted(tasks, 'task')} to train on and {held_out or 'none'} held out."
    return judged("environment", summary, findings, tasks=tasks, held_out_tasks=held_out, retries=retries)


def check_rewards(
    config: RunConfig, groups: Sequence[Group], names: Sequence[str], probed: Sequence[Problem] = ()
) -> Check:
    played = [each for group in groups for each in group.rollouts if not _is_faulty(each)]
    if not played:
        return Check("rewards", "skipped", "No rollout was played to its end.")
    rewards = [[each.reward for each in group.rollouts] for group in groups]
    scored = [each.reward for each in played if each.reward is not None]
    flat = sum(is_flat(group.rollouts, config.advantage) for group in groups)
    truncated = sum(each.truncated for each in played)
    findings = [*_truncation(config, truncated, len(played))]
    summary = f"Rewards differ within {len(groups) - flat} of {counted(len(groups), 'group')}."
    if not config.loss.samples_rollouts:
        return Check("rewards", "skipped", "They load. Only evaluations use them, and none was played.")
    if not config.loss.needs_rewards:
        summary = f"The loss {config.loss.name} needs no rewards, so they are only watched."
    else:
        findings += [
            *_unscored(played),
            *([] if _crashes(played) else _flatness(scored, flat, len(groups))),
            *probed,
        ]
        summary = summary if scored else "No rollout could be scored."
    return judged(
        "rewards",
        summary,
        findings,
        rollouts=len(played),
        unscored=len(played) - len(scored),
        reward_mean=mean(scored),
        reward_std=mean(map(spread, rewards)) if scored else None,
        flat_share=flat / len(groups),
        truncated_share=truncated / len(played),
        length_mean=mean(each.output_tokens for each in played),
        groups=[_shown(group, names, config) for group in groups[:SHOWN_GROUPS]],
    )


def _is_faulty(rollout: Rollout) -> bool:
    return rollout.stop_reason in ("error", "timeout")


def _crashes(rollouts: list[Rollout]) -> list[Problem]:
    """Only warnings, since a model's own mistakes make tools and verifiers raise too."""
    return [
        Problem(
            "warning",
            f"{count} of {counted(len(rollouts), 'rollout')} had this crash, and were scored all the same: {cause}.",
            "Unless the model's own mistake is the cause, mend it first. The rewards say little until then.",
            next(each.crashes[cause] for each in rollouts if cause in each.crashes),
        )
        for cause, count in crash_counts(rollouts).most_common(MAX_CAUSES)
        if count >= COMMON_SHARE * len(rollouts)
    ]


def _unscored(played: list[Rollout]) -> list[Problem]:
    if not (counts := causes(played)):
        return []
    advice = "Edit the environment's reward, so that it gives a number for any reply."
    found = failure(counts.most_common(1)[0][0], advice)
    problem = f"{counts.total()} of {counted(len(played), 'rollout')} have no reward. {found.problem}"
    return [
        Problem("failed" if 2 * counts.total() > len(played) else "warning", problem, advice, found.detail)
    ]


def _flatness(scored: list[float], flat: int, groups: int) -> list[Problem]:
    if not scored or flat < FLAT_SHARE * groups:
        return []
    if len(set(scored)) == 1:
        problem = f"Every rollout got {scored[0]:g}, so these groups teach nothing."
        advice = (
            "Read the replies: if they deserve different rewards, fix the reward. If all are wrong, give partial "
            "credit, easier tasks or a stronger model. If all are right, use harder tasks."
        )
    else:
        problem = f"In {flat} of {counted(groups, 'group')} all rewards are equal, and such a group teaches nothing."
        advice = "Raise `group_size` or `sampling.temperature`, or set `flat_groups: refill`."
    # A rare success can still be learned from, and so few groups cannot rule one out.
    return [Problem("warning", problem, advice)]


def _truncation(config: RunConfig, truncated: int, played: int) -> list[Problem]:
    if truncated <= TRUNCATED_SHARE * played:
        return []
    problem = f"{truncated} of {counted(played, 'rollout')} ran out of tokens."
    advice = f"Raise `sampling.max_tokens` from {config.sampling.max_tokens:,}, unless brevity is the lesson."
    if config.drop_truncated:
        problem += " `drop_truncated` keeps those out of the loss."
    return [
        Problem("failed" if config.drop_truncated and truncated == played else "warning", problem, advice)
    ]


def _shown(group: Group, names: Sequence[str], config: RunConfig) -> dict[str, Any]:
    rewards = [each.reward for each in group.rollouts]
    ranked = sorted(group.rollouts, key=lambda each: (each.reward is None, -(each.reward or 0)))
    if len(ranked) > SHOWN_ROLLOUTS:
        ranked = ranked[: SHOWN_ROLLOUTS // 2] + ranked[-SHOWN_ROLLOUTS // 2 :]
    questions = [each.get("content") for each in ranked[0].messages if each.get("role") == "user"]
    return {
        "environment": names[group.environment],
        "task": group.task,
        "prompt": excerpt(text_of(questions[-1], image="[image]"), SHOWN_REPLY) if questions else "",
        "rewards": rewards,
        "reward_mean": mean(rewards),
        "reward_std": spread(rewards),
        "flat": is_flat(group.rollouts, config.advantage),
        "samples": [
            {
                "reply": excerpt(each.completion, SHOWN_REPLY),
                "reward": each.reward,
                "stop_reason": each.stop_reason,
                "tokens": each.output_tokens,
            }
            for each in ranked
        ],
    }
