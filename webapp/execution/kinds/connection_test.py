"""What a connection test's subprocess does. It loads neither a model nor torch."""

import asyncio
from typing import Any

from rollouts.collection.mixture import Source, open_mixture
from rollouts.errors import CoppiceError
from rollouts.redaction import Redactor
from webapp.environments.models import ConnectionTest
from webapp.execution.secrets import Secrets, redactor_of
from webapp.execution.sources import runnable_spec, seconds_left, tasks_of
from webapp.jobs.database_thread import in_database_thread
from webapp.jobs.lease import Lease

CLOSING_SECONDS = 20
"""Kept back from the supervisor's deadline, so that a provider can stop what it started."""


def perform(lease: Lease[Any], secrets: Secrets) -> bool:
    test = ConnectionTest.objects.get(pk=lease.job_id)
    spec = runnable_spec(test.spec, test.project_id, secrets[0], lease)
    tasks, held_out = tasks_of(test.dataset, spec), tasks_of(test.eval_dataset, spec)
    source = Source(test.name, spec, tasks, held_out, secrets=secrets[0])
    asyncio.run(_examine(source, lease, redactor_of(secrets), round(seconds_left(lease)) - CLOSING_SECONDS))
    return True


async def _examine(source: Source, lease: Lease[ConnectionTest], redact: Redactor, seconds: float) -> None:
    update = in_database_thread(lease.update)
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
