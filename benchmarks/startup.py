"""How long a user waits for a prompt preview, and for a run's first rollouts, once the model is cached."""

import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import typer

from tests.support.instance import ENDED, Instance
from tests.support.waiting import wait_until

LIMIT_SECONDS = 600


def seconds_until(began: float, has_happened: Callable[[], object]) -> float:
    wait_until(has_happened, LIMIT_SECONDS, "the job has not got that far")
    return time.monotonic() - began


def preview(instance: Instance, environment: int, model: str) -> float:
    began = time.monotonic()
    path = f"prompt-previews/{instance.post('prompt-previews/', environment=environment, model=model)['id']}/"
    seconds = seconds_until(began, lambda: instance.get(path)["status"] in ENDED)
    if error := instance.get(path)["error"]:
        raise SystemExit(error)
    return seconds


def first_rollouts(instance: Instance, environment: int, model: str) -> float:
    """Of one token each. They are scored and stored too, so the first token came somewhat sooner."""
    began = time.monotonic()
    run = instance.launch(environment, model, steps=1, sampling={"max_tokens": 1})
    seconds = seconds_until(
        began, lambda: instance.query("select 1 from trajectories_rollout where run_id = %s", run)
    )
    instance.wait_for(run)
    return seconds


def main(model: str = "HuggingFaceTB/SmolLM2-135M-Instruct", tries: int = 5) -> None:
    """One more try comes first, which may download the model."""
    print("| From the request to | Median, s | Slowest, s |\n|---|---|---|")
    with (
        tempfile.TemporaryDirectory(prefix="coppice-benchmark-") as folder,
        Instance(Path(folder) / "home") as instance,
    ):
        for name, measure in (("A prompt preview", preview), ("A run's first rollouts", first_rollouts)):
            # Each has an environment of its own, so that no result can be reused.
            environments = (instance.create_environment(dataset=instance.upload()) for _ in range(1 + tries))
            seconds = [measure(instance, each, model) for each in environments][1:]
            print(f"| {name} | {median(seconds):.1f} | {max(seconds):.1f} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
