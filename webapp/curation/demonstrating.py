"""Starts and stops the jobs in which a stronger model demonstrates, and stores what they kept."""

from typing import Any

from django.db import transaction

from rollouts.errors import InvalidInput
from rollouts.remote.config import RemoteModel
from rollouts.schema import parse
from webapp.accounts.models import User
from webapp.curation.conversations import columns_of
from webapp.curation.models import DemonstrationJob
from webapp.curation.saved_searches import dataset_name
from webapp.environments.models import Dataset, Environment
from webapp.environments.services import saved_with_rows
from webapp.errors import Conflict
from webapp.projects.code import require_code_permission
from webapp.workers.release import stop_job
from webapp.workers.scheduler import queue_job


@transaction.atomic
def start_demonstrating(
    environment: Environment,
    *,
    user: User,
    tasks: int,
    samples: int,
    min_reward: float,
    name: str = "",
    **remote: Any,
) -> DemonstrationJob:
    """`remote` has the fields of `RemoteModel`."""
    require_code_permission(user, {"url": "A URL"})
    model, spec = parse(RemoteModel, remote), environment.revision.spec
    if spec["provider"]["kind"] == "external":
        raise InvalidInput({"environment": "Its agent runs outside Coppice, so no job can play it."})
    if not any(reward["weight"] for reward in spec["rewards"]):
        raise InvalidInput({"environment": "It has no reward by which to tell good rollouts."})
    if model.api_key_secret and model.api_key_secret not in environment.secret_names:
        known = ", ".join(environment.secret_names) or "none"
        problem = f"Add this secret to environment '{environment.name}' first. It has: {known}."
        raise InvalidInput({"api_key_secret": problem})
    return queue_job(
        DemonstrationJob,
        user,
        project_id=environment.project_id,
        name=dataset_name(name, environment),
        revision=environment.revision,
        remote=model.model_dump(mode="json"),
        tasks=tasks,
        samples=samples,
        min_reward=min_reward,
    )


def stop_demonstrating(job: DemonstrationJob) -> DemonstrationJob:
    return stop_job(job, if_ended="A job whose status is '{status}' cannot be stopped.")


@transaction.atomic
def save_kept(job: DemonstrationJob) -> DemonstrationJob:
    """Makes the dataset of a job that was stopped or has failed."""
    job = DemonstrationJob.objects.select_for_update().get(pk=job.pk)
    if not job.has_ended:
        raise Conflict("The job is still at work. Stop it first.")
    if job.dataset_id or not job.kept or not job.played.exists():
        raise Conflict("Its dataset has been made already." if job.kept else "The job has kept no rollout.")
    job.change(dataset=dataset_from(job))
    return job


def dataset_from(job: DemonstrationJob) -> Dataset:
    """Moves the job's rows there. The caller has a transaction."""
    rows = [row for rows in job.played.order_by("task").values_list("rows", flat=True) for row in rows]
    job.played.all().delete()
    dataset = Dataset(
        project_id=job.project_id,
        name=job.name,
        created_by=job.created_by,
        columns=columns_of(rows),
        origin=f"What {job.remote['model']} did in {job.revision}, where it earned at least {job.min_reward:g}",
    )
    return saved_with_rows(dataset, rows)
