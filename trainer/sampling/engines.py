"""Opens the engine that a job is to sample with."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import torch

from rollouts.engines.torch_replica import TorchReplica
from rollouts.engines.vllm.launch import Serving, open_vllm
from rollouts.engines.weights import Replica
from rollouts.errors import CoppiceError
from rollouts.modeling.architecture import context_length, long_rope_from, read_config
from rollouts.modeling.device import device_kind, on_device
from rollouts.modeling.language_model import LanguageModel
from rollouts.modeling.loading import load_processor
from trainer.config import EvaluationConfig, RunConfig
from trainer.learner.forking import start_of
from trainer.learner.models import load_frozen
from trainer.sampling.engine_choice import IN_PLACE_OF_VLLM, Choice, choose_engine
from trainer.sampling.image_check import SeesOtherwise
from trainer.sampling.vllm_limits import adapted
from trainer.sampling.weight_sync import live_versions
from trainer.store.base import Reporter

Config = RunConfig | EvaluationConfig
FirstLoad = Callable[[Replica], Awaitable[None]]
"""Gives a new engine its first weights, if it is to have any but the base model's."""


async def choose(
    config: Config,
    folder: Path,
    store: Reporter,
    *,
    learner_gpus: int = 0,
    adapter: Path | None = None,
    images: bool = False,
) -> Choice:
    choice = await asyncio.to_thread(
        choose_engine, config, folder, learner_gpus=learner_gpus, adapter=adapter, images=images
    )
    if choice.why:
        await store.notify(choice.why)
    return choice


@asynccontextmanager
async def open_replica(
    config: Config,
    folder: Path,
    store: Reporter,
    first_load: FirstLoad,
    adapter: Path | None = None,
    *,
    images: bool = False,
) -> AsyncIterator[Replica]:
    """An engine with its own copy of the model in `folder`, for a job that has no learner."""
    if isinstance(config, RunConfig):
        start = await asyncio.to_thread(start_of, config, folder)
        config, folder = start.for_engine, start.base
    choice = await choose(config, folder, store, adapter=adapter, images=images)
    async with open_server(choice, config, folder, store, first_load, adapter) as engine:
        if engine is None:
            engine = await torch_replica(config, folder, store)
            await first_load(engine)
        yield engine


@asynccontextmanager
async def open_server(
    choice: Choice,
    config: Config,
    folder: Path,
    store: Reporter,
    first_load: FirstLoad,
    adapter: Path | None = None,
) -> AsyncIterator[Replica | None]:
    """vLLM, once it has proved its first weights. None where the torch engine is to sample, with no server left."""
    if choice.kind == "vllm":
        serving = await asyncio.to_thread(_serving, choice, config, folder, store, adapter)
        async with AsyncExitStack() as stack:
            engine = None
            try:
                engine = await stack.enter_async_context(open_vllm(serving))
                await first_load(engine)
            except CoppiceError as error:
                is_its_own = not engine or error is engine.failure or isinstance(error, SeesOtherwise)
                if config.engine.needs_vllm or not is_its_own:
                    raise
                await store.notify(f"{IN_PLACE_OF_VLLM}. {error}")
            else:
                yield engine
                return
    yield None


async def torch_replica(config: Config, folder: Path, store: Reporter) -> Replica:
    device = torch.device(device_kind(config.device))
    is_trained = isinstance(config, RunConfig) and not config.lora
    model = await on_device(
        load_frozen, folder, config.model, config, device, "float32" if is_trained else None
    )
    await mention_fallback(model, store)
    return TorchReplica(model, config.engine)


def _serving(choice: Choice, config: Config, folder: Path, store: Reporter, adapter: Path | None) -> Serving:
    model, (rank, layers) = read_config(folder, config.model), adapted(config, folder, adapter)
    limit = context_length(model)
    return Serving(
        name=config.model,
        folder=folder,
        config=config.engine,
        context_length=min(config.engine.context_length or limit, limit),
        lora_rank=rank,
        live_versions=live_versions(config) if isinstance(config, RunConfig) else 1,
        top_logprobs=config.loss.top_logprobs if isinstance(config, RunConfig) else 0,
        gpus=choice.gpus,
        memory_share=choice.memory_share,
        notify=store.notify,
        report=store.set_phase,
        lora_layers=layers,
        long_rope_from=long_rope_from(model),
        processor=(processor := load_processor(folder, config.model, config.processor_kwargs)),
        takes_images=choice.takes_images and processor is not None,
    )


async def mention_fallback(model: LanguageModel | None, store: Reporter) -> None:
    if model and model.why_no_trees:
        await store.notify(
            f"Model '{model.name}' cannot take a prefix tree, because {model.why_no_trees}. "
            "Traces are computed as batches of rows that share nothing, which gives the same result more slowly."
        )
