"""Assembles a collector that runs apart from its learner."""

import functools
from collections.abc import Awaitable, Callable, Sequence

from rollouts.collection.mixture import Source, open_mixture
from trainer.config import RunConfig
from trainer.jobs.assembly import checked_chat, fetch_model, sampling_parts
from trainer.sampling import engines
from trainer.sampling.remote_collector import follow, load_first
from trainer.store.remote import Subscription


async def run_collector(
    config: RunConfig,
    number: int,
    revision: str | None,
    sources: Callable[[], Awaitable[Sequence[Source]]],
    store: Subscription,
) -> None:
    """Runs until it is cancelled. `sources` is asked once the learner has settled the run's tasks."""
    config = _with_own_servers(config, number)
    folder = await fetch_model(config.model, revision, store)
    async with engines.open_replica(config, folder, store, functools.partial(load_first, store)) as engine:
        await store.set_phase("Starting the environment")
        async with open_mixture(await sources(), store.notify) as mixture:
            chat = await checked_chat(folder, config, mixture)
            await follow(store, engine, *sampling_parts(config, mixture, engine, chat, store))


def _with_own_servers(config: RunConfig, number: int) -> RunConfig:
    """A server holds one version of the weights, so it can follow only one collector."""
    if not (urls := config.engine.vllm.urls):
        return config
    vllm = config.engine.vllm.model_copy(update={"urls": urls[number - 1 :: config.collectors]})
    return config.model_copy(update={"engine": config.engine.model_copy(update={"vllm": vllm})})
