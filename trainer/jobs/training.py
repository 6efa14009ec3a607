"""Assembles a run that trains. This is the way in for the service and for benchmarks."""

import asyncio
import functools
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from rollouts.collection.demonstrator import prompt_doubt
from rollouts.collection.deterministic_batching import DeterministicBatcher
from rollouts.collection.mixture import Mixture, Source
from rollouts.engines.torch_engine import TorchEngine
from rollouts.engines.weights import Replica
from rollouts.modeling.device import device_kind
from trainer.config import RunConfig
from trainer.config.changes import Effect, limit_reached
from trainer.jobs.assembly import (
    checked_chat,
    fetch_model,
    opened_environments,
    record_chat,
    reporter,
    sampling_parts,
)
from trainer.learner.base_identity import check_unchanged, folder_checksums
from trainer.learner.forking import Start, stacking, start_of
from trainer.learner.launch import Invite, open_learner
from trainer.learner.learner import Learner
from trainer.learner.optimizer import learning_rate
from trainer.learner.saver import Saver
from trainer.loop import Training
from trainer.metrics.early_stopping import EarlyStopping
from trainer.metrics.summaries import StepClock
from trainer.sampling.collection import Collection, Colocated, Separate
from trainer.sampling.engines import choose, mention_fallback, open_server
from trainer.sampling.image_check import check_images
from trainer.sampling.weight_sync import WeightSync
from trainer.store.base import Store
from trainer.store.manifest import Manifest, Streak, read_manifest
from trainer.store.remote import CollectorLink


@dataclass(frozen=True)
class TrainingJob:
    config: RunConfig
    sources: Sequence[Source]
    checkpoint_folder: Callable[[int], Path]
    """Where the checkpoint of a step goes."""
    weights_folder: Path
    """Where weights are published for engines with a copy of their own. The caller removes it."""
    resume_from: Path | None = None
    evaluated_step: int | None = None
    """The last step that has an evaluation already."""
    link: CollectorLink | None = None
    """Reaches the collectors, under `placement: separate`."""
    invite: Invite | None = None
    """Reaches the other nodes of a learner that has several."""
    changed: Effect = Effect.NONE
    """How the settings and environments differ from those with which `resume_from` was saved."""


@asynccontextmanager
async def open_training(job: TrainingJob, store: Store) -> AsyncIterator[Training]:
    config, manifest = job.config, read_manifest(job.resume_from) if job.resume_from else None
    async with AsyncExitStack() as stack:
        environments = await stack.enter_async_context(AsyncExitStack())
        mixture = await environments.enter_async_context(opened_environments(job.sources, store))
        for member in () if config.loss.samples_rollouts else mixture.members:
            if doubt := prompt_doubt(member.name, member.runner, member.tasks):
                await store.notify(doubt)
        total_steps = config.total_steps(mixture.task_count)
        await store.record_total_steps(total_steps)
        folder = await fetch_model(config.model, manifest.model_revision if manifest else None, store)
        models = (config.model, config.loss.teacher_model)
        base, teacher = [await asyncio.to_thread(folder_checksums, name) for name in models]
        if manifest:
            for name, then in zip(models, (manifest.base_checksums, manifest.teacher_checksums), strict=True):
                check_unchanged(name, then, manifest.step)
            await _mention_schedule(config, manifest, total_steps, store)
            if not manifest.continues_adapter:  # Whatever the settings say, its adapter rests on `model`.
                config = stacking(config)
        start = await asyncio.to_thread(start_of, config, folder)
        if start.why_stacked:
            await store.notify(start.why_stacked)
        job = replace(job, config=start.config)
        if job.link:
            await record_chat(await checked_chat(folder, config, mixture), store)
            await environments.aclose()  # The collectors open their own.
            learner, collection, busy = await _separate(job, job.link, store, stack)
        else:
            learner, collection, busy = await _colocated(job, folder, start, mixture, store, stack)
        yield Training(
            config=job.config,
            total_steps=total_steps,
            store=store,
            collection=collection,
            learner=learner,
            evaluates=any(member.held_out for member in mixture.members),
            environments=[member.name for member in mixture.members],
            clock=StepClock(busy, manifest.train_seconds if manifest else 0.0),
            early_stopping=_early_stopping(job, manifest, total_steps),
            saver=Saver(learner, store, job.checkpoint_folder, deterministic=config.deterministic),
            base_checksums=base,
            teacher_checksums=teacher,
            evaluated_step=job.evaluated_step,
        )


def _early_stopping(job: TrainingJob, manifest: Manifest | None, total_steps: int | None) -> EarlyStopping:
    """Steps that taught nothing are not held against a change. A run with no step left keeps its verdict."""
    config = job.config
    as_saved = EarlyStopping(config, manifest)
    if not manifest or limit_reached(config, total_steps, manifest.step, manifest.train_seconds):
        return as_saved
    if job.changed == Effect.SCORING:
        manifest = replace(manifest, reward_range=None)
    if job.changed >= Effect.SAMPLING or (job.changed and as_saved.verdict()):
        return EarlyStopping(config, replace(manifest, streak=Streak()))
    return as_saved


async def _mention_schedule(config: RunConfig, manifest: Manifest, total: int | None, store: Store) -> None:
    if config.optimizer.schedule != "constant" and total and manifest.step < total != manifest.total_steps:
        rate = learning_rate(config.optimizer, manifest.step + 1, total)
        await store.notify(
            f"The {config.optimizer.schedule} decay now spans {total} steps, so step {manifest.step + 1} has a "
            f"learning rate of {rate:.3g}."
        )


Halves = tuple[Learner, Collection, Callable[[], dict[str, float]]]
"""The last tells for how long each half has been busy."""


async def _colocated(
    job: TrainingJob, folder: Path, start: Start, mixture: Mixture, store: Store, stack: AsyncExitStack
) -> Halves:
    config = job.config
    gpus = config.learner.processes if device_kind(config.device) == "cuda" else 0
    choice = await choose(start.for_engine, start.base, store, learner_gpus=gpus, images=mixture.has_images)
    memory_limit = stack.enter_context(ExitStack())
    if choice.memory_share and not config.engine.server_has_own_devices:
        # torch never gives its cache back, and a server that is restarted must find its share free.
        torch.cuda.set_per_process_memory_fraction(1 - choice.memory_share, 0)
        memory_limit.callback(torch.cuda.set_per_process_memory_fraction, 1.0, 0)
    learner = await _learner(job, store, stack)
    chat = await checked_chat(folder, config, mixture)
    await record_chat(chat, store)
    copy: tuple[WeightSync, Replica] | None = None

    async def first_load(replica: Replica) -> None:
        nonlocal copy
        weight_sync = WeightSync(learner, config, job.weights_folder, replica.dtype)
        await replica.load(weights := await weight_sync.publish(changed=True))
        if choice.takes_images and chat.sees_images:
            await check_images(replica, learner, chat, weights)
        copy = weight_sync, replica

    engine: TorchEngine | Replica | None
    server = open_server(choice, start.for_engine, start.base, store, first_load)
    engine = await stack.enter_async_context(server)
    batcher = None
    if engine is None:
        memory_limit.close()
        settings = config.engine.model_dump(exclude={"kind", "vllm"})
        new_engine = functools.partial(TorchEngine, learner.models.policy, **settings)
        engine, batcher = new_engine(), DeterministicBatcher(new_engine) if config.deterministic else None
    collection = Colocated(*sampling_parts(config, mixture, engine, chat, store, batcher), store, copy)

    def busy() -> dict[str, float]:
        sampling = engine.busy_seconds + (batcher.busy_seconds if batcher else 0.0)
        return {"sampling": sampling, "learning": learner.busy_seconds}

    return learner, collection, busy


async def _separate(job: TrainingJob, link: CollectorLink, store: Store, stack: AsyncExitStack) -> Halves:
    engine, learner = job.config.engine, await _learner(job, store, stack)
    await link.record_revision(learner.models.revision)
    # Unless it is settled here, each collector chooses its own engine and precision.
    is_settled = engine.needs_vllm and engine.vllm.dtype != "auto"
    dtype = engine.vllm.dtype if is_settled else "bfloat16" if learner.models.policy.bfloat16 else "float32"
    weight_sync = WeightSync(learner, job.config, job.weights_folder, dtype)
    return learner, Separate(link, weight_sync), lambda: {"learning": learner.busy_seconds}


async def _learner(job: TrainingJob, store: Store, stack: AsyncExitStack) -> Learner:
    opening = open_learner(job.config, job.resume_from, reporter(store), job.invite)
    learner = await stack.enter_async_context(opening)
    await mention_fallback(learner.models.without_trees, store)
    return learner
