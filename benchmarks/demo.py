"""How soon `coppice up --demo` reaches a held-out reward of 0.8, from a new home each time."""

import tempfile
import time
from pathlib import Path

import typer

from benchmarks.service import GOAL, RUN_SECONDS, held_out_rewards, time_to_goal
from tests.support.instance import Instance


def one_try(home: Path) -> tuple[float, list[float]]:
    """It goes on to the run's end, since a policy may still collapse."""
    instance, began = Instance(home), time.monotonic()
    try:
        instance.start("--demo")
        (run,) = (each["id"] for each in instance.results("runs/"))
        seconds = time_to_goal(instance, run, began)
        instance.wait_for(run, seconds=RUN_SECONDS)
        return seconds, held_out_rewards(instance, run)
    finally:
        instance.discard()


def main(tries: int = 10) -> None:
    """Times include the start of Postgres and the service, but not the installation."""
    print(f"| Seconds to {GOAL} | Held-out reward at each evaluation |\n|---|---|")
    for _ in range(tries):
        with tempfile.TemporaryDirectory(prefix="coppice-benchmark-") as folder:
            seconds, curve = one_try(Path(folder) / "home")
        print(f"| {seconds:.0f} | {', '.join(f'{each:.2f}' for each in curve)} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
