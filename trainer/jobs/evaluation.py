"""Assembles a run that only evaluates."""

import asyncio
import secrets
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from rollouts.collection.mixture import Source
from rollouts.engines.base import Sampling
from rollouts.engines.weights import Replica, Weights
from rollouts.errors import CoppiceError
from rollouts.modeling.adapters import adapter_base, is_adapter
from rollouts.policy import Sampler
from trainer.config import EvaluationConfig
from trainer.jobs.assembly import checked_chat, fetch_model, opened_environments, record_chat
from trainer.learner.base_identity import check_checkpoint
from trainer.learner.models import held_as_trained
from trainer.metrics.early_stopping import causes, unscored_reason
from trainer.sampling.engines import open_replica
from trainer.sampling.evaluation import Evaluator
from trainer.store.base import Store
from trainer.store.manifest import FILE as MANIFEST
from trainer.store.manifest import read_manifest


async def run_evaluation(
    config: EvaluationConfig, sources: Sequence[Source], store: Store, checkpoint: Path | None = None
) -> None:
    """Evaluates `config.model`, or else a checkpoint, whose step the result then bears."""
    async with opened_environments(sources, store) as mixture:
        members = [replace(member, held_out=member.held_out or member.tasks) for member in mixture.members]
        if checkpoint:
            await asyncio.to_thread(check_checkpoint, checkpoint)
        manifest = read_manifest(checkpoint) if checkpoint else None
        step = manifest.step if manifest else 0
        folder = checkpoint or await fetch_model(config.model, None, store)
        is_ours = (folder / MANIFEST).exists()
        if is_ours and config.base_weights == "auto":  # Any other format would score another model.
            config = config.model_copy(update={"base_weights": held_as_trained(folder)})
        chat = await checked_chat(folder, config, mixture)
        await record_chat(chat, store)
        weights = Weights(step, f"step-{step}-{secrets.token_hex(4)}", folder, is_adapter(folder))
        base = await asyncio.to_thread(adapter_base, folder) if weights.is_adapter else folder

        async def first_load(engine: Replica) -> None:
            if checkpoint or weights.is_adapter:
                await engine.load(weights)

        adapter = folder if weights.is_adapter else None
        async with open_replica(
            config, base, store, first_load, adapter, images=mixture.has_images
        ) as engine:
            evaluator = Evaluator(config.eval, members, Sampler(engine, chat, Sampling()), config.seed)
            await store.set_phase("Evaluating")
            record = await evaluator.evaluate(step, store.set_phase)
    await store.record_evaluation(record)
    unscored = causes(rollout for group in record.groups for rollout in group.rollouts)
    if not record.tasks and any(reward.weight for source in sources for reward in source.spec.rewards):
        raise CoppiceError(unscored_reason(unscored))
