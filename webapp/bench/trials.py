"""The bench's writes, for pages and the API alike."""

import shutil
from dataclasses import replace
from datetime import timedelta
from typing import Any

from django.db import transaction
from django.db.models import QuerySet
from django.db.models.functions import Now

from rollouts.environment import EnvironmentSpec
from rollouts.errors import InvalidInput, TooLarge
from webapp.accounts.models import User
from webapp.bench.models import Trial, has_rollouts
from webapp.environments.code import check_replay, has_own_rewards
from webapp.environments.models import Dataset, Environment
from webapp.environments.services import Draft, draft_of, revise_environment
from webapp.jobs.models import ENDED
from webapp.projects.code import require_code_permission
from webapp.runs.models import Run, RunEnvironment
from webapp.workers.scheduler import queue_job

MAX_ANSWER = 100_000
TRIED_GROUPS = 4
TRIALS_KEPT = timedelta(days=1)


def uses_of(environment: Environment) -> QuerySet[RunEnvironment]:
    """Its places in runs that have tasks, the newest first."""
    return (
        RunEnvironment.objects.filter(revision__environment=environment, run__deleted_at=None)
        .exclude(dataset=None)
        .order_by("-id")
    )


def dataset_of(environment: Environment) -> Dataset | None:
    """Its own, or else the tasks that its provider last gave to a run."""
    if dataset := environment.revision.dataset:
        return dataset
    return use.dataset if (use := uses_of(environment).first()) else None


@transaction.atomic
def save_rewards(environment: Environment, rewards: Any, *, user: User) -> Environment:
    """Makes a revision that differs from the newest in its rewards alone."""
    environment = Environment.objects.select_for_update().get(pk=environment.pk)
    return revise_environment(environment, _with_rewards(environment, rewards), user=user)


@transaction.atomic
def start_trial(
    environment: Environment,
    *,
    user: User,
    rewards: Any = None,
    answer: str | None = None,
    task: int = 0,
    run: Run | None = None,
    step: int | None = None,
    probe: bool = True,
) -> Trial:
    """Scores `answer` to `task`, or the first groups of `run` at `step`. With neither, it only probes."""
    draft = draft_of(environment) if rewards is None else _with_rewards(environment, rewards)
    spec = draft.content(environment.project_id, user, environment.current)["spec"]
    if not spec["rewards"]:
        raise InvalidInput({"rewards": "There is no reward to try. Add one."})
    if (dataset := dataset_of(environment)) is None:
        problem = "Its provider has given no tasks yet. Launch a run or an evaluation first."
        raise InvalidInput({"environment": problem})
    subject: dict[str, Any] = {}
    if run and answer is not None:
        raise InvalidInput({"answer": "Give an answer or a run, not both."})
    if run:
        subject = {"groups": _groups_to_try(environment, spec, run, step, user)}
    elif answer is not None:
        if has_own_rewards(spec):  # One may run its answer.
            require_code_permission(user, {"answer": "Typing an answer for a reward that is not built in"})
        subject = _typed(dataset, task, answer)
    elif not probe:
        raise InvalidInput({"answer": "Give an answer or a run, or leave the probes on."})
    _forget_old_trials()
    return queue_job(Trial, user, environment=environment, dataset=dataset, spec=spec, probe=probe, **subject)


def _with_rewards(environment: Environment, rewards: Any) -> Draft:
    draft = draft_of(environment)
    return replace(draft, spec={**draft.spec, "rewards": rewards})


def _typed(dataset: Dataset, task: int, answer: str) -> dict[str, Any]:
    if not 0 <= task < dataset.row_count:
        raise InvalidInput({"task": f"Dataset '{dataset.name}' has tasks 0 to {dataset.row_count - 1}."})
    if len(answer) > MAX_ANSWER:
        raise TooLarge({"answer": f"An answer has at most {MAX_ANSWER:,} characters."})
    return {"task": task, "answer": answer}


def _groups_to_try(
    environment: Environment, spec: dict[str, Any], run: Run, step: int | None, user: User
) -> list[int]:
    if (played := uses_of(environment).filter(run=run).first()) is None:
        raise InvalidInput({"run": f"Run '{run.name}' has not played this environment."})
    check_replay(spec, environment.revision, played.revision, "run", user)
    check_fit(EnvironmentSpec.model_validate(spec), played, "run")
    step_of = "step" if run.kind == Run.Kind.TRAINING else "evaluation__step"
    groups = played.groups.filter(**{f"{step_of}__isnull": False})
    if (last := groups.order_by(step_of).values_list(step_of, flat=True).last()) is None:
        raise InvalidInput({"run": f"Run '{run.name}' has no rollouts of this environment yet."})
    chosen = groups.filter(**{step_of: last if step is None else step}).order_by("id")
    if not (ids := list(chosen.filter(has_rollouts()).values_list("id", flat=True)[:TRIED_GROUPS])):
        why = "left, since keep_rollouts has deleted them" if chosen.exists() else "of this environment"
        raise InvalidInput(
            {"step": f"Step {last if step is None else step} has no rollouts {why}. The last is {last}."}
        )
    return ids


def check_fit(spec: EnvironmentSpec, played: RunEnvironment, field: str) -> None:
    """The environment may have moved to other data since the run."""
    try:
        for dataset in filter(None, [played.dataset, played.eval_dataset]):
            spec.check_columns(dataset.columns, dataset.name)
    except InvalidInput as error:
        if problems := [text for name, text in error.problems.items() if name.startswith("rewards.")]:
            raise InvalidInput({field: f"The rewards do not fit the run's tasks. {problems[0]}"}) from None


def _forget_old_trials() -> None:
    old = Trial.objects.filter(created_at__lt=Now() - TRIALS_KEPT, status__in=ENDED)
    for trial in old.only("id"):
        shutil.rmtree(trial.folder, ignore_errors=True)
    old.delete()
