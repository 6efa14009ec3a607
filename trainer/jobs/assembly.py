"""What training, collecting and evaluating jobs are all assembled from."""

import asyncio
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path

from rollouts.chat.format import ChatFormat
from rollouts.collection.collector import Collector, Plan
from rollouts.collection.demonstrator import Demonstrator
from rollouts.collection.deterministic_batching import DeterministicBatcher
from rollouts.collection.mixture import Mixture, Source, open_mixture
from rollouts.collection.queue import GroupQueue
from rollouts.engines.base import Engine
from rollouts.modeling.files import Report
from rollouts.modeling.loading import chat_format, context_length_of, trainable_folder
from rollouts.policy import Sampler
from trainer.config import RunConfig
from trainer.config.run import ModelSettings
from trainer.learner.base_identity import check_if_checkpoint
from trainer.sampling.evaluation import Evaluator
from trainer.store.base import Reporter, Store


@asynccontextmanager
async def opened_environments(sources: Sequence[Source], store: Store) -> AsyncIterator[Mixture]:
    """Also records the tasks that providers come up with."""
    await store.set_phase("Starting the environment")
    async with open_mixture(sources, store.notify) as mixture:
        for position, (source, member) in enumerate(zip(sources, mixture.members, strict=True)):
            tasks = member.tasks if source.tasks is None else None
            held_out = None if source.held_out else member.held_out
            if tasks or held_out:
                await store.record_tasks(position, tasks, held_out)
        yield mixture


async def fetch_model(name: str, revision: str | None, store: Reporter) -> Path:
    await store.set_phase("Loading the model")
    folder = await asyncio.to_thread(trainable_folder, name, revision, reporter(store))
    await asyncio.to_thread(check_if_checkpoint, folder)
    return folder


async def load_chat(folder: Path, config: ModelSettings) -> ChatFormat:
    return await asyncio.to_thread(
        chat_format,
        folder,
        config.model,
        config.chat_template,
        config.chat_template_kwargs,
        config.tool_call_format,
        config.processor_kwargs,
    )


async def checked_chat(folder: Path, config: ModelSettings, mixture: Mixture) -> ChatFormat:
    chat = await load_chat(folder, config)
    mixture.check_against(chat)
    if isinstance(config, RunConfig) and not config.loss.samples_rollouts:
        context = await asyncio.to_thread(context_length_of, folder)
        is_bounded = config.max_trace_tokens and config.max_trace_tokens <= context
        for member in mixture.members:
            await Demonstrator(member.runner, chat).check(member.tasks, None if is_bounded else context)
    return chat


async def record_chat(chat: ChatFormat, store: Store) -> None:
    for problem, advice in chat.warnings():
        await store.notify(f"{problem} {advice}")
    await store.record_vocabulary(await asyncio.to_thread(chat.pieces))


def sampling_parts(
    config: RunConfig,
    mixture: Mixture,
    engine: Engine,
    chat: ChatFormat,
    queue: GroupQueue,
    batcher: DeterministicBatcher | None = None,
) -> tuple[Collector, Evaluator]:
    sampler = Sampler(engine, chat, config.sampling, config.loss.top_logprobs)
    total_steps = config.total_steps(mixture.task_count)
    plan = Plan(
        config.groups_per_step,
        config.group_size,
        config.max_staleness,
        total_steps,
        config.seed,
        config.shuffle,
        config.revisit_flat_every,
    )
    evaluator = Evaluator(config.eval, mixture.members, sampler, config.seed, total_steps)
    if not config.loss.samples_rollouts:
        mixture = Mixture([replace(each, player=Demonstrator(each.runner, chat)) for each in mixture.members])
    return Collector(plan, mixture, sampler, queue, batcher), evaluator


def reporter(store: Reporter) -> Report:
    """Sets the job's phase from any thread."""
    loop = asyncio.get_running_loop()

    def report(phase: str) -> None:
        asyncio.run_coroutine_threadsafe(store.set_phase(phase), loop)

    return report
