"""What the subprocess of a collector, or of a further node of a learner, does."""

import asyncio
import contextlib
import signal
from collections.abc import Sequence

from rollouts.collection.mixture import Source
from rollouts.runtime.wake_up import WakeUp
from trainer.config import RunConfig
from trainer.jobs.collector import run_collector
from trainer.learner.distributed.rendezvous import ProcessLost
from trainer.learner.launch import serve_node
from webapp.execution.child import describe_failure, first_cause
from webapp.execution.cores import share_the_machine
from webapp.execution.postgres.remote import CollectorStore
from webapp.execution.secrets import Secrets, redactor_of
from webapp.execution.sources import sources_of
from webapp.execution.termination import unless_terminated
from webapp.jobs.database_thread import patiently
from webapp.jobs.lease import Lease, LeaseLost
from webapp.jobs.transactions import OUTAGES
from webapp.jobs.wake_ups import listening
from webapp.runs.models import Handover, Part, Run


def perform(lease: Lease[Part], secrets: Secrets) -> bool:
    part = Part.objects.select_related("run").get(pk=lease.job_id)
    config, of_run = RunConfig.model_validate(part.run.config), Lease(Run, part.run_id, part.run_attempt)
    if not config.deterministic:
        share_the_machine(part)
    try:
        if part.role == Part.Role.NODE:
            return asyncio.run(_serve(part, config, lease, of_run))
        store = CollectorStore(lease, of_run, redactor_of(secrets))
        return asyncio.run(unless_terminated(_collect(part, config, store, secrets, lease)))
    except Exception as error:
        if isinstance(first_cause(error), LeaseLost):
            return False
        # What a provider, an engine or the learner raised would only be raised again in the next part.
        if not isinstance(first_cause(error), (*OUTAGES, ProcessLost)):
            with contextlib.suppress(LeaseLost), lease.writing(), of_run.writing() as run:
                run.ask_to_fail(f"{part} on {part.worker}: {redactor_of(secrets)(describe_failure(error))}")
        raise


async def _collect(
    part: Part, config: RunConfig, store: CollectorStore, secrets: Secrets, lease: Lease[Part]
) -> None:
    @patiently
    def sources() -> Sequence[Source]:
        return sources_of(Run.objects.get(pk=part.run_id), secrets, lease)

    async with listening(part.run_id, "collectors", store.changed):
        await run_collector(config, part.number, part.run.model_revision or None, sources, store)


async def _serve(part: Part, config: RunConfig, lease: Lease[Part], of_run: Lease[Run]) -> bool:
    handover = Handover.objects.filter(run=part.run_id, attempt=part.run_attempt).exclude(leader_address="")
    await patiently(lease.update)(phase="Waiting for the learner's first node")
    async for _ in WakeUp():  # The supervisor ends this process when the run ends.
        if found := await patiently(handover.first)():
            break
    assert found

    @patiently
    def requeue() -> bool:
        with contextlib.suppress(LeaseLost), of_run.writing() as run:
            run.requeue_without(part.worker)
            return True
        return False

    async def leave() -> None:
        """The learner cannot go on, or save, without this node. So the node stays until the run has saved."""
        await terminated.wait()
        if not await requeue():
            serving.cancel()

    terminated = asyncio.Event()
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, terminated.set)
    await patiently(lease.update)(phase="Training")
    serving = asyncio.create_task(serve_node(found.leader_address, part.number, config))
    leaving = asyncio.create_task(leave())
    await asyncio.wait([serving])
    leaving.cancel()
    return not serving.cancelled() and serving.result() is None
