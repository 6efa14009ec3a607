"""The loop of a collector that runs apart from its learner.

It blocks until the learner publishes weights or asks for an evaluation, or until there is room for more groups.
The learner publishes nothing while an evaluation is due, so that one version plays all of it.
"""

import asyncio

from rollouts.collection.collector import Collector
from rollouts.engines.weights import Replica, Weights
from trainer.sampling.evaluation import Evaluator
from trainer.store.remote import Subscription


async def load_first(store: Subscription, engine: Replica) -> None:
    await store.set_phase("Waiting for the learner")
    async for _ in store.changed:
        if (weights := await store.published()) and await _loaded(engine, weights, store):
            return


async def follow(store: Subscription, engine: Replica, collector: Collector, evaluator: Evaluator) -> None:
    """Runs until it is cancelled, or raises what a provider or the engine raised."""

    async def evaluate(version: int) -> None:
        await store.record_evaluation(await evaluator.evaluate(version, store.set_phase))

    held: int | None = None
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(collector.run())
        async for _ in store.changed:
            weights = await store.published()
            if weights and weights.version != held and await _loaded(engine, weights, store):
                held = weights.version
                await store.record_version(held)
            if held is not None:
                collector.admit_for(held)
                if await store.claim_evaluation(held):
                    tasks.create_task(evaluate(held))


async def _loaded(engine: Replica, weights: Weights, store: Subscription) -> bool:
    """False if the weights were cleaned up before they were read, as happens to a slow collector."""
    try:
        await engine.load(weights)
    except Exception:
        if weights.folder and not weights.folder.exists() and await store.published() != weights:
            return False
        raise
    return True
