"""The wall time from a launch to a held-out reward of 0.8 on routing, through the service and with TRL."""

import math
import tempfile
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Annotated

import typer

from benchmarks.service import GOAL, held_out_rewards, time_to_goal
from benchmarks.speed.rows import FASTEST_TRL
from benchmarks.speed.sides import Sides
from benchmarks.speed.work import Work

EVALUATION_STEPS = 5
# The demo's prompt and temperature. With the recipe's own, either trainer often settles on answering in a sentence.
PROMPT = {
    "system": "You are a classifier. You reply with exactly one word: "
    '"delivery", "exchange", "refund" or "pin".',
    "user": '"{{ text }}"\nOne word:',
}
SAMPLING = {"temperature": 0.7, "max_tokens": 8}
# Continuous batching is about as fast, but with it TRL settled on sentences in all four runs that were tried.
TRL = replace(FASTEST_TRL["routing"], generation="plain")
Reached = tuple[float, list[float]]
"""The seconds, which are infinite if it never got there, and the held-out rewards so far."""


def by_coppice(sides: Sides, work: Work) -> Reached:
    """The service is up already, as TRL is installed already."""
    instance, run = sides.launch(work)
    seconds = time_to_goal(instance, run["id"], time.monotonic())
    instance.api.post(f"runs/{run['id']}/stop/")
    instance.wait_for(run["id"])
    return seconds, held_out_rewards(instance, run["id"])


def by_trl(sides: Sides, work: Work) -> Reached:
    program, curve = sides.trl_program(work, TRL), []
    with program as (_, steps):
        began = time.monotonic()
        for _, step in zip(range(work.config["steps"]), steps, strict=False):
            curve += [step["held_out"]] if "held_out" in step else []
            if max(curve, default=0) >= GOAL:
                return time.monotonic() - began, curve
    return math.inf, curve


TRAINERS = {"service": ("Coppice", by_coppice), "trl": ("TRL", by_trl)}


def main(
    tasks: Path,
    held_out: Path,
    seeds: Annotated[int, typer.Option(min=1)] = 3,
    side: Annotated[list[str] | None, typer.Option(help="service or trl. Both, unless set.")] = None,
    trl_environment: Annotated[Path, typer.Option(help="TRL's virtual environment.")] = Path(".venv-trl"),
) -> None:
    """The files are of the first set of intents, from `benchmarks.routing_data`."""
    if unknown := set(side or ()) - TRAINERS.keys():
        raise typer.BadParameter(f"{', '.join(sorted(unknown))} is not among {', '.join(TRAINERS)}.")
    work = Work.load("routing", tasks).configured(sampling=SAMPLING, eval={"every": EVALUATION_STEPS})
    work = replace(
        work, environment=work.environment | {"prompt": PROMPT}, held_out=Work.load("routing", held_out).rows
    )
    print(f"| Trainer | Seed | Seconds to {GOAL} | Held-out rewards |\n|---|---|---|---|")
    medians = []
    with (
        tempfile.TemporaryDirectory(prefix="coppice-benchmark-") as folder,
        closing(Sides(Path(folder), trl_environment)) as sides,
    ):
        for name, train in (each for key, each in TRAINERS.items() if key in (side or TRAINERS)):
            times = []
            for seed in range(seeds):
                seconds, curve = train(sides, work.configured(seed=seed))
                times.append(seconds)
                reached = f"{seconds:.0f}" if math.isfinite(seconds) else "Not reached"
                print(f"| {name} | {seed} | {reached} | {', '.join(f'{x:.2f}' for x in curve)} |", flush=True)
            medians.append(median(times))
    if len(medians) == 2 and math.isfinite(sum(medians)):
        print(f"\nAt the median, Coppice gets there {medians[1] / medians[0]:.1f} times as soon.")


if __name__ == "__main__":
    typer.run(main)
