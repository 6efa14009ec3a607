"""Checks a GPU in 8 minutes and writes a report. It needs no network, database or vLLM, and 20 GB of disk."""

import asyncio
import multiprocessing
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any

import psutil
import torch
import typer

from benchmarks.bare import SUMS, train
from benchmarks.random_model import LLAMA_8B, TINY, save_random_model
from rollouts.schema import parse
from tests.support.families import FAMILIES, save_family
from trainer.config import RunConfig
from trainer.memory.needs import Device, Workload
from trainer.memory.plan import plan_memory
from trainer.memory.reading import read_shape

ROOT = Path(__file__).parent.parent
CUDA_TESTS = ["tests/trainer/test_cuda.py", "tests/rollouts/modeling/test_flex.py"]
CHECKS_SECONDS, ALL_SECONDS = 240, 470
MOST_GAP = {"float32": 1e-3, "bfloat16": 0.05}
COMMON = {"max_staleness": 0, "lora": {}, "engine": {"kind": "torch"}}
MIB = 2**20


@dataclass(frozen=True)
class Result:
    text: str
    passed: bool = True


class Part:
    """A measurement in a process of its own, so that a crash or a hang costs only its line of the report."""

    def __init__(self, measure: Callable[..., Result], *arguments: Any) -> None:
        context = multiprocessing.get_context("spawn")
        self._answers, theirs = context.Pipe(duplex=False)
        self._process = context.Process(target=_answer, args=(theirs, measure, arguments))
        self._process.start()
        theirs.close()

    def result(self, deadline: float) -> Result:
        try:
            if not self._answers.poll(max(0, deadline - time.monotonic())):
                return Result("It did not finish in time.", passed=False)
            answer: Result = self._answers.recv()
            return answer
        except EOFError:
            return Result("Its process died.", passed=False)
        finally:
            for each in psutil.Process(self._process.pid).children(recursive=True):
                each.kill()
            self._process.kill()
            self._process.join()


def _answer(answers: Connection, measure: Callable[..., Result], arguments: tuple[Any, ...]) -> None:
    answers.send(_attempted(measure, *arguments))


def _attempted(measure: Callable[..., Result], *arguments: Any) -> Result:
    try:
        return measure(*arguments)
    except Exception as error:
        return Result(f"{type(error).__name__}: {' '.join(str(error).split())[:300]}", passed=False)


def cuda_tests() -> Result:
    command = [sys.executable, "-m", "pytest", "-q", "--tb=line", "-rf", *CUDA_TESTS]
    ended = subprocess.run(
        command, cwd=ROOT, capture_output=True, text=True, timeout=CHECKS_SECONDS, check=False
    )
    return Result("```\n" + "\n".join(ended.stdout.splitlines()[-20:]) + "\n```", ended.returncode == 0)


def logprob_gap(model: Path, precision: str) -> Result:
    settings = {**COMMON, "model": str(model), "precision": precision, "base_weights": precision}
    settings |= {"steps": 2, "groups_per_step": 2, "group_size": 4, "sampling": {"max_tokens": 16}}
    [step] = asyncio.run(train(settings))
    return Result(f"{step['logprob_gap']:.1e}", step["logprob_gap"] < MOST_GAP[precision])


def family_rows(names: list[str], folder: Path) -> Result:
    rows, passed = [], True
    for name in names:
        model = save_family(folder / name, name)
        gaps = [_attempted(logprob_gap, model, precision) for precision in MOST_GAP]
        cells = [each.text if each.passed else f"**{each.text}**" for each in gaps]
        rows.append(f"| {FAMILIES[name].title} | {' | '.join(cells)} |")
        passed &= all(each.passed for each in gaps)
    return Result("\n".join(rows), passed)


def write_model(model: Path, tiny: bool) -> Result:
    save_random_model(model, TINY if tiny else LLAMA_8B)
    return Result("")


def lora_steps(model: Path, tiny: bool) -> Result:
    settings = {**COMMON, "model": str(model), "steps": 3, "gradient_checkpointing": True}
    settings |= {"groups_per_step": 2 if tiny else 8, "sampling": {"max_tokens": 4 if tiny else 128}}
    steps, shape = asyncio.run(train(settings)), read_shape(model)
    if torch.cuda.is_available():
        card = torch.cuda.get_device_properties(0)
        device = Device("cuda", card.total_memory, has_bfloat16=card.major >= 8)
        # The plan counts CUDA's context, and what torch has reserved but not handed out.
        free, total = torch.cuda.mem_get_info()
        peak = total - free - torch.cuda.memory_reserved() + torch.cuda.max_memory_reserved()
    else:
        device, peak = Device("cpu", psutil.virtual_memory().total), steps[-1]["peak_memory_mb"] * MIB
    work = Workload(len(SUMS[0]["prompt"]) + 3, evaluates=False)  # A token is a character.
    planned = plan_memory(parse(RunConfig, settings), shape, device, work=work).peak
    seconds, mfu = (fmean(step[name] for step in steps) for name in ("step_seconds", "mfu"))
    return Result(
        "| Parameters | Seconds a step | Learner's MFU | Peak, MiB | Plan, MiB | Plan's error |\n"
        "|---|---|---|---|---|---|\n"
        f"| {shape.parameters:,} | {seconds:.1f} | {mfu:.1%} | {peak / MIB:,.0f} | {planned / MIB:,.0f} "
        f"| {planned / peak - 1:+.0%} |"
    )


def main(
    out: Path = Path("gpu-report.md"),
    tiny: Annotated[bool, typer.Option(help="A tiny model in place of the 8B, as for a CPU.")] = False,
) -> None:
    """Exits with 1 if a part fails, a gap is too large, or time runs out."""
    if not (torch.cuda.is_available() or tiny):
        raise SystemExit("No GPU was found. --tiny runs on a CPU.")
    began, names = time.monotonic(), list(FAMILIES)
    shares = max(
        1, min(4, (psutil.cpu_count() or 1) // 3)
    )  # Compiling kernels takes most of a family's time.
    with tempfile.TemporaryDirectory(prefix="coppice-benchmark-") as scratch:
        model = Path(scratch) / "large"
        parts = [Part(cuda_tests), Part(write_model, model, tiny)]
        parts += [Part(family_rows, names[first::shares], Path(scratch)) for first in range(shares)]
        tests, written, *families = (each.result(began + CHECKS_SECONDS) for each in parts)
        # Alone on the device, since it is timed.
        large = Part(lora_steps, model, tiny).result(began + ALL_SECONDS) if written.passed else written
    passed = all(each.passed for each in (tests, *families, large))
    device = torch.cuda.get_device_name() if torch.cuda.is_available() else "a CPU"
    verdict = "All passed" if passed else "**Some failed**"
    sections = [
        f"# Coppice on {device}",
        f"torch {torch.__version__}. {verdict}, in {time.monotonic() - began:.0f} s.",
        "## CUDA tests",
        tests.text,
        "## Logprob gap at staleness 0",
        f"| Family | {' | '.join(MOST_GAP)} |\n|---|---|---|\n" + "\n".join(each.text for each in families),
        "## LoRA steps on a random model",
        large.text,
    ]
    out.write_text(report := "\n\n".join(sections) + "\n")
    print(report)
    raise SystemExit(not passed)


if __name__ == "__main__":
    typer.run(main)
