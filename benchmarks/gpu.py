"""Each engine with all weights and with LoRA, on this machine's device. It needs no database, broker or web server."""

import asyncio
import gc
from statistics import fmean
from typing import Annotated, Any

import torch
import typer

from benchmarks.bare import train
from rollouts.errors import CoppiceError

COLUMNS = {
    "step_seconds": "Seconds a step",
    "tokens_per_second": "Tokens a second",
    "mfu": "Learner's MFU",
    "logprob_gap": "Logprob gap",
    "peak_memory_mb": "Learner's peak, MiB",
}


def overall(steps: list[dict[str, Any]], name: str) -> float:
    """A rate is weighted by time: a plain mean would let one quick step inflate it."""
    weights = [step["step_seconds"] for step in steps] if name == "tokens_per_second" else None
    return fmean([step[name] for step in steps], weights)


def main(
    model: str = "HuggingFaceTB/SmolLM2-360M-Instruct",
    engine: Annotated[list[str] | None, typer.Option(help="torch and vllm, unless set.")] = None,
    steps: Annotated[int, typer.Option(min=2)] = 6,
    groups: int = 16,
    max_tokens: int = 256,
    token_budget: int = 8192,
    staleness: Annotated[int, typer.Option(help="Above 0, the gap also measures drift.")] = 0,
) -> None:
    on_gpu = torch.cuda.is_available()
    print(torch.cuda.get_device_name() if on_gpu else "No GPU was found, so these are a CPU's figures.")
    print(f"| Engine | Weights | {' | '.join(COLUMNS.values())} |\n{'|---' * (2 + len(COLUMNS))}|")
    for kind in engine or ["torch", "vllm"]:
        for lora in (None, {"rank": 16}):
            settings = {
                "model": model,
                "steps": steps + staleness,
                "groups_per_step": groups,
                "max_staleness": staleness,
                "sampling": {"max_tokens": max_tokens},
                "token_budget": token_budget,
                "precision": "bfloat16" if on_gpu else "float32",
                "engine": {"kind": kind},
                "lora": lora,
            }
            try:
                # The last `staleness` steps have nothing left to sample ahead, so they are too quick to count.
                measured = asyncio.run(train(settings))[: steps - 1]
                cells = " | ".join(f"{overall(measured, name):.4g}" for name in COLUMNS)
            except CoppiceError as error:
                cells = str(error).partition("\n")[0]
            print(f"| {kind} | {'LoRA' if lora else 'all'} | {cells} |", flush=True)
            gc.collect()
            if on_gpu:
                torch.cuda.empty_cache()
                torch.cuda.reset_peak_memory_stats()


if __name__ == "__main__":
    typer.run(main)
