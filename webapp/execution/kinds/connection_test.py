"""What a connection test's subprocess does. It loads neither a model nor torch."""

import asyncio
from typing import Any

from rollouts.collection.mixture import Source, open_mixture
from rollouts.environment import EnvironmentSpec
from rollouts.errors import CoppiceError
from rollouts.redaction import Redactor
from webapp.environments.models import ConnectionTest
from webapp.execution.secrets import Secrets, redactor_of
from webapp.execution.sources import tasks_of
from webapp.jobs.database_thread import in_database_thread
from webapp.jobs.lease import Lease

CLOSING_SECONDS = 20
"""Kept back from the supervisor's deadline, so that a provider can stop what it started."""


def perform(lease: Lease[Any], secrets: Secrets) -> bool:
    test = ConnectionTest.objects.get(pk=lease.job_id)
    spec = EnvironmentSpec.model_validate(test.spec)
    tasks, held_out = tasks_of(test.dataset, spec), tasks_of(test.eval_dataset, spec)
    source = Source(test.name, spec, tasks, held_out, secrets=secrets[0])
    asyncio.run(_examine(source, lease, redactor_of(secrets)))
    return True


async def _examine(source: Source, lease: Lease[ConnectionTest], redact: Redactor) -> None:
    update, seconds = in_database_thread(lease.update), ConnectionTest.deadline_seconds - CLOSING_SECONDS
    notices: list[str] = []

    async def notify(notice: str) -> None:
        if (notice := redact(notice)) not in notices:
            notices.append(notice)
            await update(notices=notices)

    await update(phase=(phase := "Starting the environment"))
    try:
        async with asyncio.timeout(seconds) as deadline, open_mixture([source], notify) as mixture:
            (member,) = mixture.members
            await update(phase=(phase := "Checking the provider"))
            result = {
                "check": await member.runner.provider.check(),
                "tasks": len(member.tasks),
                "held_out_tasks": len(member.held_out or ()),
                "first_prompt": member.tasks[0].messages,
            }
    except TimeoutError:
        if not deadline.expired():
            raise
        raise CoppiceError(
            f"It was still {phase.lower()} after {seconds:g} seconds, and was given up."
        ) from None
    await update(result=redact(result))
