"""How soon `coppice up --demo` reaches a held-out reward of 0.8, from a new home each time."""

import tempfile
import time
from pathlib import Path

import typer

from tests.support.instance import ENDED, Instance

GOAL = 0.8


def one_try(home: Path, to_the_end: bool) -> tuple[float | None, list[float]]:
    instance, began, reached = Instance(home), time.monotonic(), None
    try:
        instance.start("--demo")
        while True:
            time.sleep(2)
            for run in instance.results("runs/"):
                curve = [each["reward_mean"] for each in instance.results(f"runs/{run['id']}/evals/")]
                if not reached and max(curve, default=0) >= GOAL:
                    reached = time.monotonic() - began
                if run["status"] in ENDED or (reached and not to_the_end):
                    return reached, curve
    finally:
        instance.discard()


def main(tries: int = 10, to_the_end: bool = True) -> None:
    """Times include the start of Postgres and the service, but not the installation."""
    print(f"| Seconds to {GOAL} | Held-out reward at each evaluation |\n|---|---|")
    for _ in range(tries):
        with tempfile.TemporaryDirectory(prefix="coppice-benchmark-") as folder:
            reached, curve = one_try(Path(folder) / "home", to_the_end)
        seconds = f"{reached:.0f}" if reached else "Never"
        print(f"| {seconds} | {', '.join(f'{each:.2f}' for each in curve)} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
