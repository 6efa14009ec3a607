"""The training loop. Synchronous training is the same loop with `max_staleness: 0`.

Collectors run beside it. The loop blocks until enough groups are finished, and again before each update until
whatever reads the current weights (their hand-over, an evaluation, a checkpoint) is done. The hand-over releases
the collectors. It never waits for a checkpoint to reach the disk, unless the next is due.
"""

import asyncio
from dataclasses import dataclass
from typing import Any

from rollouts.errors import CoppiceError
from rollouts.types import Group
from trainer.algorithm.batch import Batch, make_batch
from trainer.config import RunConfig
from trainer.config.changes import limit_reached
from trainer.learner.learner import Learner
from trainer.learner.optimizer import learning_rate
from trainer.learner.saver import Saver
from trainer.metrics.early_stopping import EarlyStopping
from trainer.metrics.names import STEP_METRICS
from trainer.metrics.summaries import StepClock, environment_metrics, group_metrics, peak_memory_mb
from trainer.sampling.collection import Collection
from trainer.sampling.group_selection import take_groups
from trainer.store.base import StepRecord, Store
from trainer.store.manifest import Manifest


@dataclass
class Training:
    config: RunConfig
    total_steps: int | None
    store: Store
    collection: Collection
    learner: Learner
    evaluates: bool
    clock: StepClock
    early_stopping: EarlyStopping
    saver: Saver
    base_checksums: dict[str, str]
    teacher_checksums: dict[str, str]
    environments: list[str]
    evaluated_step: int | None = None

    def __post_init__(self) -> None:
        self._uninterruptible: set[asyncio.Task[None]] = set()
        self._weights_changed, self._recorded = True, self.version

    @property
    def version(self) -> int:
        return self.learner.models.policy.version

    async def run(self) -> None:
        """Trains to the end. If it is cancelled or fails, `save` keeps what it has learned."""
        async with asyncio.TaskGroup() as tasks:
            watched = self.collection.run(), self.learner.watch(), self.saver.watch()
            beside = [tasks.create_task(each) for each in watched]
            await self.store.set_phase("Training")
            while not self._is_finished():
                readers = tasks.create_task(self._read_weights())
                groups, replaced = await take_groups(self.store, self.collection, self.config, self.version)
                batch = make_batch(groups, self.config)
                metrics = await self.learner.compute_gradients(batch.samples)
                await readers
                await self._shielded(self._publish(groups, replaced, batch, metrics))
            for task in beside:
                task.cancel()
        await self._read_weights(last=True)
        await self.saver.settled()
        await self._conclude()

    async def save(self) -> None:
        endings = await asyncio.gather(*self._uninterruptible, return_exceptions=True)
        if self.version != self._recorded:  # Weights of a step that is on no record could not be resumed.
            raise next(ending for ending in endings if ending)
        if self.version:
            await self.store.set_phase("Saving a checkpoint")
            await self._checkpoint()
            await self.saver.settled()

    def _is_finished(self) -> bool:
        is_at_end = limit_reached(self.config, self.total_steps, self.version, self.clock.train_seconds)
        return bool(is_at_end or self.early_stopping.verdict())

    async def _shielded(self, work: Any) -> None:
        """Lets `work` finish even if the loop is cancelled, so that weights and records never disagree."""
        task = asyncio.create_task(work)
        self._uninterruptible.add(task)
        await asyncio.shield(task)
        self._uninterruptible.remove(task)

    async def _publish(
        self, groups: list[Group], replaced: list[Group], batch: Batch, metrics: dict[str, Any]
    ) -> None:
        step = self.version + 1
        metrics |= group_metrics(groups, replaced, batch, self.version)
        metrics |= environment_metrics(groups + replaced, self.environments)
        if not self.config.loss.samples_rollouts:  # No demonstration is meant to have a reward.
            metrics |= {"unscored": 0, "environment_unscored": None, "environment_flat_share": None}
        metrics |= await self.collection.metrics()
        self._weights_changed = bool(batch.samples)
        metrics |= await self.learner.update(learning_rate(self.config.optimizer, step, self.total_steps))
        metrics |= self.clock.lap(
            sum(each.output_tokens for group in groups + replaced for each in group.rollouts)
        )
        metrics["peak_memory_mb"] = peak_memory_mb(self.learner.models.policy.device)
        record = StepRecord(step, groups, batch.flat, replaced, dict.fromkeys(STEP_METRICS) | metrics)
        await self.store.record_step(record)
        self._recorded = step
        self.early_stopping.observe(record, learned=bool(batch.samples))
        if self.learner.token_budget < self.config.token_budget:
            await self.store.notify(
                f"Memory ran out, so token_budget was lowered to {self.learner.token_budget}."
            )

    async def _read_weights(self, *, last: bool = False) -> None:
        """Hands this version over, with the evaluation and the checkpoint that are due at it."""

        def due(every: int | None) -> bool:
            return last or bool(every and self.version % every == 0)

        is_new = self.evaluates and self.evaluated_step != self.version
        evaluates = is_new and (not self.version or due(self.config.eval.every))
        # An evaluation would take places from a deterministic step's rollouts, at no fixed moments.
        evaluates_first = evaluates and self.config.deterministic
        if (evaluates or not last) and not evaluates_first:
            await self.collection.adopt(self.version, changed=self._weights_changed)
        async with asyncio.TaskGroup() as readers:
            if self.version and due(self.config.checkpoints.every):
                readers.create_task(self._shielded(self._checkpoint()))
            if evaluates:
                await self.store.set_phase("Evaluating")
                await self.collection.evaluate(self.version)
                self.evaluated_step = self.version
                await self.store.set_phase("Finishing" if last else "Training")
            if evaluates_first and not last:
                await self.collection.adopt(self.version, changed=self._weights_changed)

    async def _checkpoint(self) -> None:
        manifest = Manifest(
            step=self.version,
            model=self.config.model,
            model_revision=self.learner.models.revision,
            train_seconds=self.clock.train_seconds,
            reward_range=self.early_stopping.reward_range,
            total_steps=self.total_steps,
            seed=self.config.seed,
            consumed=await self.store.consumed(),
            streak=self.early_stopping.streak,
            base_weights=self.learner.models.base_weights,
            base_checksums=self.base_checksums,
            teacher_checksums=self.teacher_checksums,
            continues_adapter=bool(self.learner.models.parent_adapter),
        )
        await self.saver.save(manifest)

    async def _conclude(self) -> None:
        if stop := self.early_stopping.verdict(at_end=True):
            if not stop.solved:
                raise CoppiceError(stop.reason)
            await self.store.notify(f"Training ended at step {self.version}. {stop.reason}")
        elif reason := self.early_stopping.idle_throughout():
            await self.store.notify(f"No step changed the weights. {reason}")
