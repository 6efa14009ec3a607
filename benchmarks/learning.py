"""Held-out reward before and after training, through the REST API, for several settings and seeds."""

from pathlib import Path
from statistics import fmean
from typing import Annotated, Any

import typer

from benchmarks.service import ROUTING, running_service

LORA = {"lora": {"rank": 16}, "optimizer": {"learning_rate": 3e-4}}
OBJECTIVES: dict[str, dict[str, Any]] = {"dapo": {"loss": {"name": "dapo"}}, "dppo": {}, "lora": LORA}
VARIANTS: dict[str, dict[str, Any]] = {
    "default": {},
    **{
        f"{name}-{age}": {**base, "max_staleness": age} for name, base in OBJECTIVES.items() for age in (0, 4)
    },
    "qlora": {**LORA, "base_weights": "nf4"},
    "distill": {"loss": {"name": "distill", "teacher": "HuggingFaceTB/SmolLM2-360M-Instruct"}},
}


def main(
    tasks: Path,
    held_out: Path,
    recipe: Path = ROUTING,
    variant: Annotated[list[str] | None, typer.Option(help=f"Any of {', '.join(VARIANTS)}.")] = None,
    seeds: int = 3,
) -> None:
    if unknown := set(variant or ()) - set(VARIANTS):
        raise typer.BadParameter(f"Unknown variant: {', '.join(unknown)}.")
    with running_service(recipe, tasks, held_out) as service:
        print(
            "| Variant | Seed | Held-out reward at each evaluation | Loss, first and last 5 | Oldest | Minutes |"
        )
        print("|---|---|---|---|---|---|")
        for name in variant or ["default"]:
            for seed in range(seeds):
                result = service.train(**VARIANTS[name], seed=seed, checkpoints={"every": None})
                curve = ", ".join(f"{each['reward_mean']:.2f}" for each in result.evaluations)
                losses, minutes = result.series("loss"), sum(result.series("step_seconds")) / 60
                ends, oldest = (
                    f"{fmean(losses[:5]):.3f}, {fmean(losses[-5:]):.3f}",
                    max(result.series("staleness_max")),
                )
                print(f"| {name} | {seed} | {curve} | {ends} | {oldest} | {minutes:.1f} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
