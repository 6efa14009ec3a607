"""How soon `coppice up --demo` reaches a held-out reward of 0.8, from a new home each time."""

import tempfile
import time
from pathlib import Path
from typing import Any

import typer

from benchmarks.service import GOAL, RUN_SECONDS, held_out_rewards, time_to_goal
from tests.support.instance import Instance


def with_seed(instance: Instance, demo: dict[str, Any], seed: int) -> int:
    """One machine repeats a seed's run almost exactly. Another rounds otherwise, which is as good as a new seed."""
    instance.post(f"runs/{demo['id']}/stop/")
    (environment,) = instance.results("environments/")
    config = demo["config"] | {"seed": seed}
    return int(instance.post("runs/", name="Demo", environment=environment["id"], config=config)["id"])


def one_try(home: Path, seed: int) -> tuple[float, list[float]]:
    """It goes on to the run's end, since a policy may still collapse."""
    instance, began = Instance(home), time.monotonic()
    try:
        instance.start("--demo")
        (demo,) = instance.results("runs/")
        run = with_seed(instance, demo, seed) if seed else demo["id"]
        seconds = time_to_goal(instance, run, began)
        instance.wait_for(run, seconds=RUN_SECONDS)
        return seconds, held_out_rewards(instance, run)
    finally:
        instance.discard()


def main(tries: int = 10, first_seed: int = 0) -> None:
    """Times include the start of Postgres and the service, but not the installation."""
    print(f"| Seed | Seconds to {GOAL} | Held-out reward at each evaluation |\n|---|---|---|")
    for seed in range(first_seed, first_seed + tries):
        with tempfile.TemporaryDirectory(prefix="coppice-benchmark-") as folder:
            seconds, curve = one_try(Path(folder) / "home", seed)
        print(f"| {seed} | {seconds:.0f} | {', '.join(f'{each:.2f}' for each in curve)} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
