"""What the subprocess of a run or an export does. Only the work modules of jobs load torch."""

import asyncio
import contextlib
import signal
import threading
import time
from collections.abc import Coroutine
from typing import Any

from django.db import Error, connection

from rollouts.collection.mixture import Source
from rollouts.modeling.device import share_cores
from trainer.config import EvaluationConfig, RunConfig
from trainer.jobs.evaluation import run_evaluation
from trainer.jobs.export import export_checkpoint
from trainer.jobs.training import TrainingJob, open_training
from trainer.learner.distributed.coordinator import ProcessLost
from webapp.automation.mirror.feeding import mirroring
from webapp.execution.child import first_cause
from webapp.execution.postgres import rollback
from webapp.execution.postgres.exchange import LearnerExchange
from webapp.execution.postgres.store import PostgresStore
from webapp.execution.secrets import Secrets, redactor_of
from webapp.execution.sources import sources_of
from webapp.jobs.database_thread import patiently
from webapp.jobs.lease import Lease, LeaseLost
from webapp.jobs.models import Job, Status
from webapp.jobs.transactions import OUTAGES
from webapp.jobs.wake_ups import listening
from webapp.runs.model_card import model_card
from webapp.runs.models import Checkpoint, Export, Part, Run
from webapp.runs.parts import restart
from webapp.workers.models import Worker

NEIGHBOUR_CHECK_SECONDS = 3


def perform(lease: Lease[Any], secrets: Secrets) -> bool:
    """True if the job reached its end, False if it was interrupted."""
    job = lease.model.objects.get(pk=lease.job_id)
    if not (isinstance(job, Run) and job.config.get("deterministic")):  # Threads decide the order of sums.
        share_the_machine(job)
    if isinstance(job, Export):
        _export(job, lease)
        return True
    try:
        return _run(job, lease, secrets)
    except Exception as error:
        if isinstance(cause := first_cause(error), ProcessLost):
            asyncio.run(_ask_for_restart(lease, str(cause)))
        elif isinstance(cause, OUTAGES):
            asyncio.run(_ask_for_restart(lease, f"The database failed: {' '.join(str(cause).split())}"))
        raise


def _run(run: Run, lease: Lease[Run], secrets: Secrets) -> bool:
    sources, store = sources_of(run, secrets), PostgresStore(lease, redactor_of(secrets))
    if run.kind == Run.Kind.EVALUATION:
        _evaluate(run, sources, store, lease)
        return True
    checkpoint = rollback.resume(lease)
    run.refresh_from_db()
    with mirroring(run, lease):
        job = _training_job(run, checkpoint, sources, LearnerExchange(lease))
        return asyncio.run(_train(job, store, lease))


@patiently
def _ask_for_restart(lease: Lease[Run], cause: str) -> None:
    with contextlib.suppress(LeaseLost), lease.writing() as run:
        restart(run, cause)


def share_the_machine(job: Job) -> None:
    threading.Thread(target=_make_room_for_neighbours, args=[job.worker], daemon=True).start()


def _make_room_for_neighbours(worker: str) -> None:
    sharing = 1
    while True:
        try:
            here = Worker.objects.filter(host__in=Worker.objects.filter(name=worker).values("host"))
            running = {"status": Status.RUNNING, "worker__in": here.values("name")}
            jobs = Run.objects.filter(**running).count() + Part.objects.filter(**running).count() or 1
        except Error:
            connection.close()
        else:
            if jobs != sharing:
                share_cores(sharing := jobs)
        time.sleep(NEIGHBOUR_CHECK_SECONDS)


def _training_job(
    run: Run, checkpoint: Checkpoint | None, sources: list[Source], exchange: LearnerExchange
) -> TrainingJob:
    return TrainingJob(
        config=RunConfig.model_validate(run.config),
        sources=sources,
        checkpoint_folder=lambda step: run.checkpoints_folder / f"attempt-{run.attempt}-step-{step}",
        weights_folder=run.weights_folder,
        resume_from=checkpoint.path if checkpoint else None,
        evaluated_step=run.evaluations.order_by("step").values_list("step", flat=True).last(),
        exchange=exchange if run.is_separate else None,
        invite=exchange.invite,
    )


async def _train(job: TrainingJob, store: PostgresStore, lease: Lease[Run]) -> bool:
    # Until the model is loaded there is nothing to save, and SIGTERM simply ends the process.
    woken = (
        listening(lease.job_id, "learner", job.exchange.changed) if job.exchange else contextlib.nullcontext()
    )
    async with woken, open_training(job, store) as training:
        try:
            if await unless_terminated(training.run()):
                return True
        except Exception:
            with contextlib.suppress(Exception):  # The first failure is the one to report.
                await training.save()
            raise
        await training.save()
        return False


async def unless_terminated(work: Coroutine[Any, Any, None]) -> bool:
    task = asyncio.create_task(work)
    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGTERM, task.cancel)
    await asyncio.wait([task])
    loop.remove_signal_handler(signal.SIGTERM)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A late pause must not undo how the run has ended.
    if not task.cancelled():
        task.result()
    return not task.cancelled()


def _evaluate(run: Run, sources: list[Source], store: PostgresStore, lease: Lease[Run]) -> None:
    if failed := run.evaluations.filter(tasks=0):  # Nothing could be scored, and it has been resumed.
        with lease.writing():
            failed.update(superseded=True)
    rollback.clear_superseded(lease)
    if not run.evaluations.exists():  # It may have been paused just after its result.
        config = EvaluationConfig.model_validate(run.config)
        asyncio.run(run_evaluation(config, sources, store, run.checkpoint.path if run.checkpoint else None))


def _export(export: Export, lease: Lease[Export]) -> None:
    gap = export_checkpoint(
        export.checkpoint.path,
        export.archive,
        merged=export.format == Export.Format.MERGED,
        card=model_card(export),
        report=lambda phase: lease.update(phase=phase),
    )
    lease.update(logprob_gap=gap, size_bytes=export.archive.stat().st_size)
