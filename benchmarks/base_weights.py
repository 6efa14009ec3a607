"""Peak memory of LoRA steps on a CPU with the base in each format, beside the memory plan. It needs Linux."""

import asyncio
import multiprocessing
import os
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import psutil
import typer

from benchmarks.random_model import LLAMA_1B, TINY, save_random_model
from rollouts.collection.mixture import Source
from rollouts.environment import EnvironmentSpec
from rollouts.prompts.tasks import Tasks
from rollouts.schema import parse
from trainer.config import RunConfig
from trainer.jobs.training import TrainingJob, open_training
from trainer.memory.needs import Device, Workload
from trainer.memory.plan import plan_memory
from trainer.memory.reading import read_shape
from trainer.store.memory import MemoryStore

MOST_SHARE = {"float32": 1.0, "bfloat16": 0.65, "nf4": 0.45}
MOST_ERROR = 0.15
ROWS = [{"prompt": f"Please multiply {n} by {n + 17}."} for n in range(11, 19)]
# No two replies score alike, so no group is flat and every step learns.
REWARD = "import zlib\n\ndef reward(completion):\n    return zlib.crc32(completion.encode()) / 2**32\n"
SAMPLE_SECONDS, DEADLINE_SECONDS = 0.004, 1800
MIB = 2**20


def train(config: RunConfig, folder: Path) -> None:
    spec, store = parse(EnvironmentSpec, {"rewards": [{"kind": "python", "code": REWARD}]}), MemoryStore()
    sources = [Source("sums", spec, Tasks("sums", ROWS, spec))]

    async def run() -> None:
        job = TrainingJob(config, sources, lambda step: folder / str(step), folder / "weights")
        async with open_training(job, store) as training:
            await training.run()

    asyncio.run(run())
    if not all(step.metrics["grad_norm"] for step in store.steps):
        raise RuntimeError("A step did not learn, so the learner's memory was not measured.")


def peak_of(config: RunConfig, folder: Path) -> int:
    """A new process's most resident bytes that no file backs. The kernel can drop mapped files' pages."""
    child = multiprocessing.get_context("spawn").Process(target=train, args=(config, folder))
    child.start()
    watched, peak, deadline = psutil.Process(child.pid), 0, time.monotonic() + DEADLINE_SECONDS
    try:
        while child.is_alive() and time.monotonic() < deadline:
            with suppress(psutil.NoSuchProcess):
                memory = watched.memory_info()
                peak = max(peak, memory.rss - memory.shared)
            time.sleep(SAMPLE_SECONDS)
    finally:
        child.kill()
        child.join()
    if child.exitcode:
        raise RuntimeError(f"The run in {config.base_weights} ended with the code {child.exitcode}.")
    return peak


def main(
    groups: int = 2,
    max_tokens: Annotated[int, typer.Option(help="From 16 on, float32 also keeps packed weights.")] = 3,
    tiny: Annotated[bool, typer.Option(help="A tiny model, which shows the process's own overhead.")] = False,
) -> None:
    """Exits with 1 if a target is missed."""
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    peaks, missed = {}, []
    with tempfile.TemporaryDirectory(prefix="coppice-benchmark-") as name:
        model = Path(name) / "model"
        tokenizer = save_random_model(model, TINY if tiny else LLAMA_1B)
        work = Workload(
            len(tokenizer.encode(f"<|user|>{ROWS[0]['prompt']}<|end|><|assistant|>")), evaluates=False
        )
        shape, device = read_shape(model), Device("cpu", psutil.virtual_memory().total)
        print(f"{shape.parameters:,} parameters, and prompts of {work.prompt_tokens} tokens.\n")
        print(
            "| `base_weights` | Peak, MiB | Of float32's | Plan, MiB | Plan's error |\n|---|---|---|---|---|"
        )
        for held in ["float32"] if tiny else MOST_SHARE:
            # The second step is the first whose passes run beside the optimizer's state.
            settings = {"model": str(model), "base_weights": held, "lora": {}, "steps": 2, "max_staleness": 0}
            settings |= {"groups_per_step": groups, "group_size": 4, "sampling": {"max_tokens": max_tokens}}
            config = parse(RunConfig, settings)
            peak = peaks[held] = peak_of(config, Path(name) / held)
            planned = plan_memory(config, shape, device, work=work).peak
            share, error = peak / peaks["float32"], planned / peak - 1
            print(
                f"| {held} | {peak / MIB:,.0f} | {share:.0%} | {planned / MIB:,.0f} | {error:+.1%} |",
                flush=True,
            )
            missed += [held] if share > MOST_SHARE[held] or abs(error) > MOST_ERROR else []
    if missed and not tiny:
        raise SystemExit(f"A target is missed in {' and '.join(missed)}.")


if __name__ == "__main__":
    typer.run(main)
