"""Where a synchronous step's time on the CPU goes, by kind of operator."""

import asyncio
import multiprocessing
import os
import sys
import tempfile
from collections.abc import AsyncIterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Annotated, Any

import torch
import typer

from benchmarks.service import RUN_SECONDS
from benchmarks.speed.agent import declare_provider
from benchmarks.speed.work import Work
from rollouts.collection.mixture import Source
from rollouts.environment import EnvironmentSpec
from rollouts.modeling.device import on_device
from rollouts.prompts.tasks import Tasks
from trainer.config import RunConfig
from trainer.jobs.training import TrainingJob, open_training
from trainer.store.memory import MemoryStore
from webapp.execution.variables import CPU_VARIABLES, JOB_VARIABLES

KINDS = {
    "Matrix products": ("linear_pointwise", "aten::mm", "aten::addmm"),
    "Attention": ("attention", "sampled_addmm", "embedding_bag"),
    "Copies": ("copy_", "aten::cat", "index_select", "fill_", "reorder"),
    "Element-wise": ("aten::",),
}
Seconds = dict[str, float]


@asynccontextmanager
async def profiled(into: Seconds) -> AsyncIterator[None]:
    profiler = torch.profiler.profile()
    await on_device(profiler.start)
    yield
    await on_device(profiler.stop)
    into |= dict.fromkeys(KINDS, 0.0)
    for event in profiler.key_averages():
        if kinds := [kind for kind, parts in KINDS.items() if any(part in event.key for part in parts)]:
            into[kinds[0]] += event.self_cpu_time_total / 1e6


async def last_step(work: Work, folder: Path) -> dict[str, Seconds]:
    spec, config = EnvironmentSpec.model_validate(work.environment), RunConfig.model_validate(work.config)
    sources = [Source("tasks", spec, Tasks("tasks", work.rows, spec))]
    job = TrainingJob(config, sources, lambda step: folder / str(step), folder / "weights")
    phases: dict[str, Seconds] = {"sampling": {}, "learning": {}}
    store = MemoryStore()
    async with open_training(job, store) as training, AsyncExitStack() as profile:
        learner: Any = training.learner
        compute_gradients, update = learner.compute_gradients, learner.update

        async def begin_learning(samples: Any) -> Any:
            await profile.aclose()
            if training.version + 1 == config.steps:
                await profile.enter_async_context(profiled(phases["learning"]))
            return await compute_gradients(samples)

        async def end_learning(learning_rate: float) -> Any:
            metrics = await update(learning_rate)
            await profile.aclose()
            if training.version + 1 == config.steps:
                await profile.enter_async_context(profiled(phases["sampling"]))
            return metrics

        learner.compute_gradients, learner.update = begin_learning, end_learning
        await training.run()
    for phase, seconds in phases.items():
        seconds["The rest"] = store.steps[-1].metrics["phase_seconds"][phase] - sum(seconds.values())
    return phases


def _profile(work: Work, folder: Path) -> dict[str, Seconds]:
    return asyncio.run(last_step(work, folder))


def main(recipe: str, tasks: Path, steps: Annotated[int, typer.Option(min=2)] = 2) -> None:
    """Only the last step is profiled, since the heap grows in the first."""
    work = Work.load(recipe, tasks).configured(steps=steps, max_staleness=0, device="cpu")
    work = work.with_its_own_topics() if recipe == "routing" else work
    with tempfile.TemporaryDirectory(prefix="coppice-benchmark-") as folder:
        # Both the allocator's settings and the providers are read when a process starts.
        declare_provider(Path(folder))
        sys.path.append(folder)
        os.environ.update(JOB_VARIABLES | CPU_VARIABLES)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            phases = pool.submit(_profile, work, Path(folder)).result(timeout=RUN_SECONDS)
    print(f"| Seconds | {' | '.join(KINDS)} | The rest |\n{'|---' * (len(KINDS) + 2)}|")
    for phase, seconds in phases.items():
        print(f"| {phase.capitalize()} | {' | '.join(f'{each:.2f}' for each in seconds.values())} |")


if __name__ == "__main__":
    typer.run(main)
