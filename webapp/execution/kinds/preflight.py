"""What a preflight's subprocess does."""

import asyncio
from dataclasses import asdict
from typing import Any

from rollouts.collection.mixture import Source
from trainer.config import RunConfig
from trainer.preflight.report import Check
from trainer.preflight.run import preflight
from webapp.environments.models import Dataset
from webapp.execution.cores import share_the_machine
from webapp.execution.secrets import Secrets, redactor_of
from webapp.execution.sources import runnable_spec, tasks_of, training_tasks
from webapp.execution.termination import unless_terminated
from webapp.jobs.database_thread import in_database_thread
from webapp.jobs.lease import Lease
from webapp.launching.models import Preflight


def perform(lease: Lease[Any], secrets: Secrets) -> bool:
    job = Preflight.objects.get(pk=lease.job_id)
    share_the_machine(job)
    config, sources = RunConfig.model_validate(job.config), _sources(job, secrets, lease)
    update, redact = in_database_thread(lease.update), redactor_of(secrets)

    async def show(phase: str, checks: list[Check], notices: list[str]) -> None:
        await update(
            phase=phase, checks=redact([asdict(each) for each in checks]), notices=redact(notices[:])
        )

    async def examine() -> None:
        await preflight(config, sources, job.weights_folder, show)

    return asyncio.run(unless_terminated(examine()))


def _sources(job: Preflight, secrets: Secrets, lease: Lease[Any]) -> list[Source]:
    sources = []
    for tried, own_secrets in zip(job.environments.all(), secrets, strict=True):
        revision = tried.revision
        spec = runnable_spec(revision.spec, revision.environment.project_id, own_secrets, lease)
        named = Dataset.objects.filter(pk=job.config["loss"].get("dataset"), project=job.project_id).first()
        tasks, held_out = (
            training_tasks(named or revision.dataset, spec, job.config),
            tasks_of(revision.eval_dataset, spec),
        )
        sources.append(Source(revision.environment.name, spec, tasks, held_out, tried.weight, own_secrets))
    return sources
