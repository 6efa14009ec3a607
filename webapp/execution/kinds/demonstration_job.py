"""What a demonstration job's subprocess does. It loads neither a model nor torch."""

import asyncio
import json
import math
from collections.abc import Iterator

from django.db import transaction
from django.db.models import Sum
from django.db.models.functions import Length

from rollouts.collection.group_runner import Round
from rollouts.collection.mixture import Member, Source, open_mixture
from rollouts.collection.seeds import derive_seed
from rollouts.errors import CoppiceError
from rollouts.images.references import hashes_in, images_in
from rollouts.redaction import Redactor, shortened
from rollouts.remote.config import RemoteModel
from rollouts.remote.policy import open_round
from rollouts.types import Group, Row
from webapp.curation.conversations import rows_of
from webapp.curation.demonstrating import dataset_from
from webapp.curation.models import DemonstratedImage, DemonstrationJob
from webapp.execution.secrets import Secrets, redactor_of
from webapp.execution.sources import runnable_spec, tasks_of
from webapp.images.store import hold_images
from webapp.jobs.database_thread import patiently
from webapp.jobs.lease import Lease
from webapp.tables import MAX_BYTES

MAX_TEXT = 4000


def perform(lease: Lease[DemonstrationJob], secrets: Secrets) -> bool:
    job = DemonstrationJob.objects.select_related("revision__environment").get(pk=lease.job_id)
    if job.dataset_id:  # An earlier attempt stored it, and its worker then shut down.
        return True
    revision, spec = job.revision, runnable_spec(job.revision.spec, job.project_id, secrets[0], lease)
    source = Source(revision.environment.name, spec, tasks_of(revision.dataset, spec), secrets=secrets[0])
    lease.update(phase="Starting the environment")
    asyncio.run(_Demonstrator(job, lease, redactor_of(secrets)).run(source))
    job.refresh_from_db()
    if not job.kept:
        raise CoppiceError(_why_none(job))
    lease.update(phase="Storing the dataset")
    with transaction.atomic():  # The job's row is locked last, or its lease could not be renewed meanwhile.
        dataset = dataset_from(job)
        with lease.writing() as held:
            held.change(dataset=dataset)
    return True


class _Demonstrator:
    def __init__(self, job: DemonstrationJob, lease: Lease[DemonstrationJob], redact: Redactor) -> None:
        self._job, self._lease, self._redact = job, lease, redact
        self._done = set(job.played.values_list("task", flat=True))
        self._size: int = job.played.aggregate(size=Sum(Length("rows"), default=0))["size"]

    async def run(self, source: Source) -> None:
        job, update = self._job, patiently(self._lease.update)
        remote = RemoteModel.model_validate(job.remote)

        async def notify(notice: str) -> None:
            print(self._redact(notice), flush=True)

        async with (
            open_round(remote, source.secrets, job.samples) as round_,
            open_mixture([source], notify) as mixture,
        ):
            (member,) = mixture.members
            chosen = member.tasks.subset(job.tasks)
            await update(phase="Playing", tasks_total=len(chosen))
            left = (index for index in chosen if index not in self._done)
            async with asyncio.TaskGroup() as players:
                for _ in range(math.ceil(remote.concurrency / job.samples)):
                    players.create_task(self._play(member, round_, left))

    async def _play(self, member: Member, round_: Round, left: Iterator[int]) -> None:
        for index in left:
            group = await member.runner.play(member.tasks, index, round_, derive_seed(self._job.pk, index))
            await self._record(group, member.tasks.rows[index])

    @patiently
    def _record(self, group: Group, task: Row) -> None:
        rows: list[Row] = []
        kept, rejected = 0, []
        for rollout in group.rollouts:
            if rollout.reward is None:
                continue
            is_good = rollout.reward >= self._job.min_reward and not rollout.truncated
            if own := list(rows_of(task, rollout.calls)) if is_good else []:
                rows, kept = [*rows, *self._redact(own)], kept + 1
            else:
                rejected.append(self._redact(shortened(rollout.completion, MAX_TEXT)))
        size = self._size + len(json.dumps(rows, ensure_ascii=False))
        if size > MAX_BYTES:
            raise CoppiceError(f"What it has kept fills a dataset's {MAX_BYTES // 2**20} MiB. Save that.")
        failures = [
            each.error or "Every reward returned None." for each in group.rollouts if each.reward is None
        ]
        with self._lease.writing() as job:
            # It exists if a commit went through whose answer was lost.
            played, is_new = job.played.get_or_create(task=group.task, defaults={"rows": rows})
            if is_new:
                held = hold_images(job.project_id, hashes_in(rows), images_in(rows))
                DemonstratedImage.objects.bulk_create(
                    DemonstratedImage(played=played, image_id=id_) for id_ in held.values()
                )
                rewards = [job.best_reward, *(each.reward for each in group.rollouts)]
                job.change(
                    tasks_done=job.tasks_done + 1,
                    kept=job.kept + kept,
                    unscored=job.unscored + len(failures),
                    best_reward=max((each for each in rewards if each is not None), default=None),
                    first_failure=job.first_failure or next(iter(failures), "")[:MAX_TEXT],
                    first_rejected=job.first_rejected or next(iter(rejected), ""),
                )
        self._size = size


def _why_none(job: DemonstrationJob) -> str:
    if job.best_reward is None:
        return f"No rollout could be scored. The first cause: {job.first_failure}"
    if job.best_reward < job.min_reward:
        return (
            f"No rollout earned {job.min_reward:g}. The best of {job.rollouts:,} earned {job.best_reward:g}."
        )
    return (
        "Every rollout that earned enough was cut off, or had no call to train on. Try a higher max_tokens."
    )
