"""What the subprocess of a training or evaluation run does."""

import asyncio
import contextlib

from rollouts.collection.mixture import Source
from trainer.config import EvaluationConfig, RunConfig
from trainer.config.changes import Effect
from trainer.jobs.evaluation import run_evaluation
from trainer.jobs.training import TrainingJob, open_training
from trainer.learner.distributed.rendezvous import ProcessLost
from webapp.automation.mirror.feeding import mirroring
from webapp.curation.held_out import held_out_rows
from webapp.execution.child import first_cause
from webapp.execution.cores import share_the_machine
from webapp.execution.postgres import rollback
from webapp.execution.postgres.remote import PostgresCollectorLink
from webapp.execution.postgres.store import PostgresStore
from webapp.execution.secrets import Secrets, redactor_of
from webapp.execution.sources import sources_of
from webapp.execution.termination import unless_terminated
from webapp.jobs.database_thread import patiently
from webapp.jobs.lease import Lease, LeaseLost
from webapp.jobs.transactions import OUTAGES
from webapp.jobs.wake_ups import listening
from webapp.runs.models import Checkpoint, Run


def perform(lease: Lease[Run], secrets: Secrets) -> bool:
    run = Run.objects.get(pk=lease.job_id)
    if not run.config.get("deterministic"):  # Threads decide the order of sums.
        share_the_machine(run)
    try:
        return _run(run, lease, secrets)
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
    _mention_held_out_rows(run, lease)
    run.refresh_from_db()
    with mirroring(run, lease):
        job = _training_job(run, checkpoint, sources, PostgresCollectorLink(lease))
        return asyncio.run(_train(job, store, lease))


def _mention_held_out_rows(run: Run, lease: Lease[Run]) -> None:
    """A dataset of demonstrations may be older than the split that held some of its tasks out."""
    if not (run.config["loss"].get("dataset") and (dataset := run.first.dataset)):
        return
    if rows := held_out_rows(dataset, run.first.revision):
        with lease.writing() as held:
            held.add_notice(
                f"Dataset '{dataset.name}' demonstrates held-out tasks, in {len(rows):,} of its {dataset.row_count:,} "
                "rows. Evaluations of this run and of its forks will overstate what the model can do."
            )


@patiently
def _ask_for_restart(lease: Lease[Run], cause: str) -> None:
    with contextlib.suppress(LeaseLost), lease.writing() as run:
        run.ask_to_restart(cause)


def _training_job(
    run: Run, checkpoint: Checkpoint | None, sources: list[Source], link: PostgresCollectorLink
) -> TrainingJob:
    unsaved = run.changes.filter(attempt__gt=checkpoint.attempt if checkpoint else 0)
    return TrainingJob(
        config=RunConfig.model_validate(run.config),
        sources=sources,
        checkpoint_folder=lambda step: run.checkpoints_folder / f"attempt-{run.attempt}-step-{step}",
        weights_folder=run.weights_folder,
        resume_from=checkpoint.path if checkpoint else None,
        evaluated_step=run.evaluations.order_by("step").values_list("step", flat=True).last(),
        link=link if run.is_separate else None,
        invite=link.invite,
        changed=Effect(max(unsaved.values_list("effect", flat=True), default=Effect.NONE)),
    )


async def _train(job: TrainingJob, store: PostgresStore, lease: Lease[Run]) -> bool:
    # Until the model is loaded there is nothing to save, and SIGTERM simply ends the process.
    woken = listening(lease.job_id, "learner", job.link.changed) if job.link else contextlib.nullcontext()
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


def _evaluate(run: Run, sources: list[Source], store: PostgresStore, lease: Lease[Run]) -> None:
    if failed := run.evaluations.filter(tasks=0):  # Nothing could be scored, and it has been resumed.
        with lease.writing():
            failed.update(superseded=True)
    rollback.clear_superseded(lease)
    if not run.evaluations.exists():  # It may have been paused just after its result.
        config = EvaluationConfig.model_validate(run.config)
        asyncio.run(run_evaluation(config, sources, store, run.checkpoint.path if run.checkpoint else None))
