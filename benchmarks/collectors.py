"""Trained rollouts a second as collectors are added, and what each rollout costs Postgres.

The engines are scripted. The workers, the queue, the rewards and the learner, on a tiny model, are real.
"""

import os
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil
import typer

from tests.support.instance import Instance
from tests.support.models import save_tiny_model

GROUPS, GROUP_SIZE, STALENESS, TOKENS = 16, 8, 2, 16
PATCH = """
import sys
if "webapp.execution.fork_server" in sys.orig_argv or "runs.part" in sys.orig_argv:
    from benchmarks.scripted_replica import install
    install({places}, {call_seconds})
"""


def measure(instance: Any, model: Path, collectors: int, seconds: float) -> tuple[float, float]:
    """Rollouts a second, and seconds of Postgres's CPU a rollout, once all collectors are at work."""
    environment = instance.create_environment(dataset=instance.upload())
    run = instance.launch(
        environment,
        model,
        placement="separate",
        collectors=collectors,
        steps=1_000_000,
        groups_per_step=GROUPS,
        group_size=GROUP_SIZE,
        max_staleness=STALENESS,
        sampling={"max_tokens": TOKENS},
        optimizer={"learning_rate": 1e-5},
        checkpoints={"every": None},
    )
    # The groups that the first collector took while it was alone have to pass through.
    steps: list[dict[str, Any]] = []
    while sum(step["collectors"] == collectors for step in steps) <= STALENESS + 1:
        instance.wait_for(run, step=len(steps) + 1, seconds=300)
        steps = instance.results(f"runs/{run}/metrics/")
    began, used = time.monotonic(), postgres_seconds(instance)
    time.sleep(seconds)
    busy_share = (postgres_seconds(instance) - used) / (time.monotonic() - began)
    measured = instance.results(f"runs/{run}/metrics/", page_size=1000)[len(steps) :]
    instance.post(f"runs/{run}/stop/")
    instance.wait_for(run, "stopped")
    rate = sum(step["rollouts"] for step in measured) / sum(step["step_seconds"] for step in measured)
    return rate, busy_share / rate


def postgres_seconds(instance: Any) -> float:
    master = psutil.Process(
        int((instance.home / "postgres" / "data" / "postmaster.pid").read_text().split()[0])
    )
    return sum(sum(each.cpu_times()[:4]) for each in (master, *master.children()))


def main(places: int = 8, call_seconds: float = 0.4, seconds: float = 40) -> None:
    print(
        f"Each engine takes {places} calls at once, of {call_seconds} s: {places / call_seconds:g} a second."
    )
    print("| Collectors | Engine | Rollouts trained a second | Postgres CPU a rollout |\n|---|---|---|---|")
    rates: list[float] = []
    with tempfile.TemporaryDirectory(prefix="coppice-benchmark-") as name:
        folder = Path(name)
        model, path = (
            save_tiny_model(folder / "model"),
            os.pathsep.join([name, str(Path(__file__).parents[1])]),
        )
        for collectors, limited in ((1, True), (2, True), (4, True), (2, False)):
            patch = PATCH.format(places=places, call_seconds=call_seconds * limited)
            (folder / "sitecustomize.py").write_text(patch)
            with Instance(folder / f"home-{len(rates)}", COPPICE_SLOTS="8", PYTHONPATH=path) as instance:
                rate, cost = measure(instance, model, collectors, seconds)
                rates.append(rate)
                engine = "fixed" if limited else "instant"
                print(f"| {collectors} | {engine} | {rate:.1f} | {cost * 1000:.2f} ms |", flush=True)
    print(f"\nFour collectors train {rates[2] / rates[0]:.2f} times as many as one.")
    print(f"At the last row's cost, one core of Postgres is full at {1 / cost:,.0f} rollouts a second.")


if __name__ == "__main__":
    typer.run(main)
