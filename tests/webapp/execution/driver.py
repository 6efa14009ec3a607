"""Plays a run's part against the real store, without a model."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from django.db import connection, transaction

from rollouts.collection.collector import Plan
from rollouts.types import Call, Group, Rollout
from trainer.algorithm.batch import make_batch
from trainer.sampling.group_selection import choose
from trainer.store.base import EvalRecord, StepRecord
from trainer.store.integrity import write_checksums
from trainer.store.manifest import OPTIMIZER_FILE, Manifest, write_manifest
from webapp.execution.postgres import rollback
from webapp.execution.postgres.store import PostgresStore
from webapp.execution.recovery import restart_or_fail
from webapp.insights.ledger import ledger_of
from webapp.jobs.lease import Lease
from webapp.runs.mixing import MixEntry
from webapp.runs.models import Run
from webapp.runs.services import launch_training

GROUPS = 2


def fates(run):
    ledger = ledger_of(run)
    assert ledger.unaccounted == 0
    return {entry.fate: entry.rollouts for entry in ledger.entries if entry.rollouts}


def is_locked(run_id):
    def probe():
        with closing(connection), transaction.atomic():
            return not Run.objects.filter(pk=run_id).select_for_update(skip_locked=True)

    with ThreadPoolExecutor(1) as other:
        return other.submit(probe).result()


class Driver:
    """Plays the parts of a collector and a learner against the real store, one move at a time."""

    def __init__(self, like, **config):
        config = {"model": "m", "steps": 1000, "groups_per_step": GROUPS, "group_size": 2, **config}
        mix = [MixEntry(like.first.revision.environment)]
        self.id = launch_training(name="driven", mix=mix, config=config, user=like.created_by).pk
        self.config = self.run.parsed_config()
        self.plan = Plan(GROUPS, 2, self.config.max_staleness, 1000, 0, False)
        self.lineage, self.sampled_by = [], {}
        self.begin()

    @property
    def run(self):
        return Run.objects.get(pk=self.id)

    def begin(self):
        self.lease = Lease.take(Run, self.id)
        self.store = PostgresStore(self.lease)
        checkpoint = rollback.resume(self.lease)
        self.version = checkpoint.step if checkpoint else 0
        del self.lineage[self.version :]
        self.open = []
        self.admit()

    def admit(self):
        tickets = asyncio.run(self.store.admit(self.plan.limit(self.version), self.version))
        self.open += [(ticket, self.version) for ticket in tickets]

    def finish(self, place=0):
        """Its first token is of the version that admitted it, and its last of the present one."""
        ticket, admitted = self.open.pop(place % len(self.open))
        rollouts = [
            Rollout([Call([1], [2, 3], [-1.0, -1.0], [admitted, self.version])], reward=reward)
            for reward in (0.0, 1.0)
        ]
        self.sampled_by[ticket.group] = list(self.lineage)
        asyncio.run(self.store.finish(Group(ticket.draw % 2, rollouts, ticket.group)))

    def step(self):
        staleness = self.config.max_staleness
        while not (ids := choose(asyncio.run(self.store.pending()), self.version, GROUPS, staleness)):
            self.finish()
        groups = asyncio.run(self.store.load(ids))
        for group in groups:
            assert self.version - group.oldest_version <= staleness
            assert self.sampled_by[group.id] == self.lineage[: group.newest_version]
        make_batch(groups, self.config)
        self.version += 1
        self.lineage.append(self.lease.attempt)
        asyncio.run(self.store.record_step(StepRecord(self.version, groups, set(), [], {})))
        self.admit()

    def evaluate(self, reward=0.5):
        groups = [Group(0, [Rollout([], reward=reward)])]
        asyncio.run(self.store.record_evaluation(EvalRecord(self.version, groups, 1, reward, None)))

    def write(self, suffix=""):
        folder = self.run.checkpoints_folder / f"attempt-{self.lease.attempt}-step-{self.version}{suffix}"
        folder.mkdir(parents=True)
        (folder / OPTIMIZER_FILE).write_bytes(bytes(1000))
        write_manifest(folder, Manifest(self.version, "m", None, 0.0, None))
        write_checksums(folder)
        return folder

    def save(self):
        asyncio.run(self.store.record_checkpoint(self.version, self.write()))
        return self.run.checkpoints.get(step=self.version)

    def die(self):
        with self.lease.writing() as job:
            restart_or_fail(job, "It was killed.\n\nIts log.")

    def crash(self):
        self.die()
        self.begin()

    def do(self, moves):
        return [getattr(self, move)() for move in moves.split()][-1]
