"""The trainer's `Store`, in Postgres. Every write checks the lease, and stores its events with it."""

import asyncio
import functools
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, closing, contextmanager
from pathlib import Path

from django.db import connection, transaction
from django.db.models import Max

from rollouts import types
from rollouts.collection.queue import Ticket
from rollouts.collection.revisits import Revisits
from rollouts.prompts.tasks import Tasks
from rollouts.redaction import Redactor
from trainer.store.base import EvalRecord, Pending, StepRecord
from trainer.store.manifest import Consumed
from webapp.environments.models import Dataset
from webapp.environments.services import keep_discovered
from webapp.execution.postgres import admission, retention
from webapp.execution.postgres.samples import sample_of
from webapp.insights.behaviours.watcher import Watcher
from webapp.insights.findings import review_evaluation, review_step
from webapp.insights.ledger import tally_step
from webapp.jobs.database_thread import in_database_thread, patiently
from webapp.jobs.lease import Lease
from webapp.jobs.transactions import bounded_transaction
from webapp.jobs.wake_ups import wake
from webapp.runs.models import Evaluation, Run, RunEnvironment, Step, emit
from webapp.trajectories.models import GIVEN_BACK, PENDING, Call, Group, Rollout, RunVocabulary
from webapp.trajectories.records import load_groups, save_rollouts
from webapp.trajectories.vocabularies import stored_vocabulary

GROUPS_PER_SAVE = 50


class PostgresStore:
    def __init__(self, lease: Lease[Run], redact: Redactor | None = None) -> None:
        self._lease, self._redact = lease, redact or Redactor({})
        self._owner = {"run_id": lease.job_id, "attempt": lease.attempt}
        self._groups = Group.objects.filter(run_id=lease.job_id)
        self._watcher = Watcher()

    def _writing(self) -> AbstractContextManager[Run]:
        return self._lease.writing()

    @patiently
    def admit(self, limit: int, version: int, revisits: Revisits | None = None) -> list[Ticket]:
        with self._lease.writing() as run:
            return admission.admit(run, limit, version, revisits)

    @patiently
    def finish(self, group: types.Group) -> None:
        with self._lease.writing():
            self._store_if_open(group)

    def _store_if_open(self, group: types.Group) -> bool:
        row = self._groups.filter(pk=group.id, status=Group.Status.OPEN)
        return bool(
            row.update(
                status=Group.Status.FINISHED, newest_version=group.newest_version, **self._played(group)
            )
            and save_rollouts([(group.id, group)])
        )

    @functools.cached_property
    def _environment_ids(self) -> list[int]:
        return list(RunEnvironment.objects.filter(run_id=self._lease.job_id).values_list("id", flat=True))

    def _played(self, group: types.Group) -> dict[str, int]:
        return {"environment_id": self._environment_ids[group.environment], "task": group.task}

    @in_database_thread
    def record_tasks(self, environment: int, tasks: Tasks | None, held_out: Tasks | None) -> None:
        # The rows go in before the run's row is locked, since the lease cannot be renewed while it is.
        with transaction.atomic():
            pinned = RunEnvironment.objects.get(pk=self._environment_ids[environment])
            if tasks:
                pinned.dataset = self._keep(tasks, pinned.run)
            if held_out:
                pinned.eval_dataset = self._keep(held_out, pinned.run)
            with self._lease.writing():
                pinned.save(update_fields=["dataset", "eval_dataset"])

    def _keep(self, tasks: Tasks, run: Run) -> Dataset:
        rows = self._redact(list(tasks.rows))
        return keep_discovered(name=tasks.name, rows=rows, project=run.project, user=run.created_by)

    @in_database_thread
    def record_vocabulary(self, pieces: Sequence[bytes]) -> None:
        vocabulary = stored_vocabulary(pieces)  # Before the run's row is locked: it is megabytes.
        with self._lease.writing() as run:
            RunVocabulary.objects.update_or_create(run=run, defaults={"vocabulary_id": vocabulary})

    @patiently
    def record_total_steps(self, total_steps: int | None) -> None:
        self._lease.update(total_steps=total_steps)

    @patiently
    def pending(self) -> list[Pending]:
        rows = self._groups.filter(status__in=PENDING).order_by("id").values_list("id", "version", "status")
        return [Pending(id_, version, status == Group.Status.FINISHED) for id_, version, status in rows]

    @patiently
    def load(self, ids: list[int]) -> list[types.Group]:
        return load_groups(ids)

    @patiently
    def replace(self, ids: list[int]) -> None:
        with self._lease.writing() as run:
            self._groups.filter(pk__in=ids).update(status=Group.Status.REPLACED)
            if run.is_separate:
                wake(run.pk, "collectors")

    @patiently
    def record_step(self, record: StepRecord) -> None:
        with self._lease.writing() as run:
            flat = [group.id for group in record.groups if group.id in record.flat]
            trained = [group.id for group in record.groups if group.id not in record.flat]
            self._groups.filter(pk__in=flat).update(step=record.step, status=Group.Status.FLAT)
            self._groups.filter(pk__in=trained).update(step=record.step, status=Group.Status.TRAINED)
            self._groups.filter(pk__in=[group.id for group in record.replaced]).update(step=record.step)
            rollout_ids = _mark_rollouts([*record.groups, *record.replaced])
            fates = tally_step(run, record)
            step = Step.objects.create(**self._owner, step=record.step, metrics=record.metrics, fates=fates)
            run.step = record.step
            run.save(update_fields=["step"])
            emit(run.pk, ("step", step.summary()), ("sample", sample_of(record, rollout_ids)))
            self._watcher.watch(run, record)
            review_step(run)

    @patiently
    def record_evaluation(self, record: EvalRecord) -> None:
        with self._storing_evaluation(record):
            pass

    @contextmanager
    def _storing_evaluation(self, record: EvalRecord) -> Iterator[Run]:
        """The rows go in before any job's row is locked, since its lease cannot be renewed while it is."""
        with bounded_transaction():
            evaluation = self._insert_evaluation(record)
            with self._writing() as run:
                emit(run.pk, ("eval", evaluation.summary()))
                review_evaluation(run, evaluation)
                yield run

    def _insert_evaluation(self, record: EvalRecord) -> Evaluation:
        low, high = record.interval or (None, None)
        evaluation = Evaluation.objects.create(
            **self._owner,
            step=record.step,
            tasks=record.tasks,
            reward_mean=record.reward_mean,
            reward_low=low,
            reward_high=high,
            metrics=record.metrics,
        )
        shared = {"status": Group.Status.EVALUATED, "version": record.step, "evaluation": evaluation}
        # A few at a time, or preparing them would leave the transaction idle for longer than it may be.
        for start in range(0, len(record.groups), GROUPS_PER_SAVE):
            groups = record.groups[start : start + GROUPS_PER_SAVE]
            rows = Group.objects.bulk_create(
                Group(**self._owner, **shared, **self._played(group)) for group in groups
            )
            save_rollouts([(row.pk, group) for row, group in zip(rows, groups, strict=True)])
        return evaluation

    @patiently
    def consumed(self) -> Consumed:
        consumed = self._groups.exclude(status__in=GIVEN_BACK).exclude(step=None)
        below = consumed.aggregate(newest=Max("draw", default=-1))["newest"] + 1
        overtaken = set(self._groups.filter(step=None, draw__lt=below).values_list("draw", flat=True))
        overtaken -= set(consumed.filter(draw__in=overtaken).values_list("draw", flat=True))
        return Consumed(below, sorted(draw or 0 for draw in overtaken))

    async def record_checkpoint(self, step: int, folder: Path) -> None:
        await self._publish_checkpoint(step, folder, await asyncio.to_thread(retention.size_of, folder))
        await asyncio.to_thread(self._free_space, step)

    @patiently
    def _publish_checkpoint(self, step: int, folder: Path, size: int) -> None:
        with self._lease.writing() as run:
            path = str(folder.relative_to(run.folder))
            checkpoint = run.checkpoints.create(
                attempt=run.attempt, step=step, relative_path=path, size_bytes=size
            )
            Run.objects.filter(pk=run.pk).update(restarts=0)
            emit(run.pk, ("checkpoint", {"id": checkpoint.pk, "step": step, "size_bytes": size}))

    def _free_space(self, saved_step: int) -> None:
        """On a connection of its own, since deleting is slow."""
        with closing(connection), retention.harmlessly():
            retention.tidy_checkpoints(self._lease)
            while retention.delete_some_old_rollouts(self._lease.job_id, saved_step):
                pass

    @patiently
    def set_phase(self, phase: str) -> None:
        self._lease.update(phase=self._redact(phase))

    @patiently
    def notify(self, notice: str) -> None:
        with self._writing() as run:
            run.add_notice(self._redact(notice))


def _mark_rollouts(groups: list[types.Group]) -> dict[tuple[int, int], int]:
    """Stores what the learner decided of each rollout. Returns rows' ids by group and index."""
    played = {(group.id, index): each for group in groups for index, each in enumerate(group.rollouts)}
    rows = list(Rollout.objects.filter(group__in=[group.id for group in groups]).only("group_id", "index"))
    for row in rows:
        rollout = played[row.group_id, row.index]
        row.advantage = rollout.advantage
        if left_out := [index for index, call in enumerate(rollout.calls) if not call.trained]:
            Call.objects.filter(rollout=row, index__in=left_out).update(trained=False)
    Rollout.objects.bulk_update(rows, ["advantage"], batch_size=500)
    credited = {row.pk: played[row.group_id, row.index].calls for row in rows}
    credited = {id_: calls for id_, calls in credited.items() if any(c.advantage is not None for c in calls)}
    turns = list(Call.objects.filter(rollout__in=credited).only("rollout_id", "index"))
    for turn in turns:
        turn.advantage = credited[turn.rollout_id][turn.index].advantage
    Call.objects.bulk_update(turns, ["advantage"], batch_size=500)
    return {(row.group_id, row.index): row.pk for row in rows}
