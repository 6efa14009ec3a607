"""Opens the engine that a job is to sample with."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import torch

from rollouts.engines.torch_replica import TorchReplica
from rollouts.engines.vllm.launch import Serving, open_vllm
from rollouts.engines.weights import Replica
from rollouts.modeling.device import device_kind, on_device
from rollouts.modeling.language_model import LanguageModel
from rollouts.modeling.loading import context_length_of
from trainer.config import EvaluationConfig, RunConfig
from trainer.learner.models import load_frozen
from trainer.sampling.engine_choice import Choice, choose_engine
from trainer.sampling.weight_sync import live_versions
from trainer.store.base import Reporter


async def choose(
    config: RunConfig | EvaluationConfig, folder: Path, store: Reporter, *, learner_gpus: int = 0
) -> Choice:
    choice = await asyncio.to_thread(choose_engine, config, folder, learner_gpus=learner_gpus)
    if choice.why:
        await store.notify(choice.why)
    return choice


@asynccontextmanager
async def open_replica(
    choice: Choice,
    config: RunConfig | EvaluationConfig,
    folder: Path,
    store: Reporter,
    lora_rank: int | None = None,
) -> AsyncIterator[Replica]:
    """An engine with its own copy of the model in `folder`."""
    if choice.kind == "torch":
        device = torch.device(device_kind(config.device))
        is_trained = isinstance(config, RunConfig) and not config.lora
        model = await on_device(
            load_frozen, folder, config.model, config, device, "float32" if is_trained else None
        )
        await mention_fallback(model, store)
        yield TorchReplica(model, config.engine)
        return
    limit = await asyncio.to_thread(context_length_of, folder)
    serving = Serving(
        name=config.model,
        folder=folder,
        config=config.engine,
        context_length=min(config.engine.context_length or limit, limit),
        lora_rank=lora_rank,
        live_versions=live_versions(config) if isinstance(config, RunConfig) else 1,
        top_logprobs=config.loss.top_logprobs if isinstance(config, RunConfig) else 0,
        gpus=choice.gpus,
        memory_share=choice.memory_share,
        notify=store.notify,
        report=store.set_phase,
    )
    async with open_vllm(serving) as engine:
        yield engine


async def mention_fallback(model: LanguageModel | None, store: Reporter) -> None:
    if model and model.why_no_trees:
        await store.notify(
            f"Model '{model.name}' cannot take a prefix tree, because {model.why_no_trees}. "
            "Traces are computed as batches of rows that share nothing, which gives the same result more slowly."
        )
