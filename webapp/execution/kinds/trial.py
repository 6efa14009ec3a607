"""What a trial's subprocess does. It loads neither a model nor torch."""

import asyncio
from collections.abc import Mapping
from dataclasses import asdict
from typing import Any

from rollouts.environment import EnvironmentSpec
from rollouts.errors import CoppiceError
from rollouts.images.content import text_of
from rollouts.prompts.tasks import Tasks
from rollouts.rewards.assignments import assignment_of
from rollouts.rewards.base import Assignment
from rollouts.rewards.made_up import made_up_rollout
from rollouts.rewards.observed import open_observed_scorer
from rollouts.rewards.probes import SAMPLED_ROWS, probe_rewards
from rollouts.rewards.scorer import Scorer
from rollouts.types import Rollout
from webapp.bench.models import Trial
from webapp.bench.stored import StoredGroup, load_stored, whole_rows
from webapp.environments.models import Dataset
from webapp.execution.secrets import Secrets, redactor_of
from webapp.execution.sources import runnable_spec
from webapp.jobs.lease import Lease
from webapp.runs.models import RunEnvironment

MAX_TEXT = 4000


def perform(lease: Lease[Trial], secrets: Secrets) -> bool:
    trial, redact = Trial.objects.get(pk=lease.job_id), redactor_of(secrets)
    spec = runnable_spec(trial.spec, trial.environment.project_id, secrets[0], lease)
    lease.update(phase="Scoring")
    groups = _try_stored(trial, spec, secrets[0]) if trial.groups else _try_typed(trial, spec, secrets[0])
    result = {"groups": redact(groups)}
    lease.update(result=result, phase="Probing")
    tried = [rollout for group in groups for rollout in group["rollouts"]]
    # A reward that fails on everything would only fail on each probe too, perhaps a deadline at a time.
    if trial.probe and not (tried and all(rollout["error"] for rollout in tried)):
        report = asyncio.run(probe_rewards(spec, _sample(trial.dataset, spec), secrets[0]))
        lease.update(result={**result, "probes": redact({**asdict(report), "warnings": report.warnings})})
    return True


def _sample(dataset: Dataset, spec: EnvironmentSpec) -> Tasks:
    """Rows from all over the dataset, which may be too large to load for every trial."""
    count = min(SAMPLED_ROWS, dataset.row_count)
    rows = whole_rows(dataset, [place * dataset.row_count // count for place in range(count)])
    return Tasks(dataset.name, [rows[index] for index in sorted(rows)], spec)


def _try_typed(trial: Trial, spec: EnvironmentSpec, secrets: Mapping[str, str]) -> list[dict[str, Any]]:
    if trial.task is None:
        return []
    row = whole_rows(trial.dataset, [trial.task])[trial.task]
    try:
        assignment = assignment_of(spec, row)
    except CoppiceError as error:
        raise CoppiceError(f"Task {trial.task} has no prompt: {error}.") from None
    rollout = made_up_rollout(assignment, trial.answer)

    async def score() -> None:
        async with open_observed_scorer(spec.rewards, secrets) as scorer:
            await scorer.score(assignment, [rollout])

    asyncio.run(score())
    return [{"task": trial.task, "prompt": _question(assignment), "rollouts": [_verdict(rollout, spec)]}]


def _try_stored(trial: Trial, spec: EnvironmentSpec, secrets: Mapping[str, str]) -> list[dict[str, Any]]:
    groups = load_stored(RunEnvironment.objects.get(groups=trial.groups[0]), trial.groups, spec)

    async def score() -> list[dict[str, Any]]:
        async with open_observed_scorer(spec.rewards, secrets) as scorer:
            return [await _compared(group, scorer, spec) for group in groups]

    return asyncio.run(score())


async def _compared(group: StoredGroup, scorer: Scorer, spec: EnvironmentSpec) -> dict[str, Any]:
    await scorer.score(group.assignment, group.rollouts)
    stored = zip(group.rollout_ids, group.rewards_before, group.rollouts, strict=True)
    return {
        "id": group.id,
        "step": group.step,
        "task": group.task,
        "prompt": _question(group.assignment),
        "change": group.change().value,
        "rollouts": [{"id": id_, "before": before, **_verdict(each, spec)} for id_, before, each in stored],
    }


def _question(assignment: Assignment) -> str:
    return (
        text_of(assignment.opening[-1].get("content"), image="[image]")[:MAX_TEXT]
        if assignment.opening
        else ""
    )


def _verdict(rollout: Rollout, spec: EnvironmentSpec) -> dict[str, Any]:
    components = [
        {"name": each.label, "weight": each.weight, **asdict(rollout.scores[each.label])}
        for each in spec.rewards
        if rollout.scores
    ]
    return {
        "completion": rollout.completion[:MAX_TEXT],
        "reward": rollout.reward,
        "error": rollout.error,
        "components": components,
    }
