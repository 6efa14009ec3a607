"""A step of 4 groups of 8 on images that are new, through the whole service and with TRL's GRPOTrainer."""

import json
import tempfile
from contextlib import closing
from pathlib import Path
from statistics import fmean
from typing import Annotated

import typer
import yaml
from typer import Option

from benchmarks.digits import EXAMPLE
from benchmarks.speed.machine import apart, describe_machine
from benchmarks.speed.sides import Sides, TrlSettings
from benchmarks.speed.work import Work


def work_of(steps: int, settings: str) -> Work:
    """The example's, with no image met twice and no flat group. Steps are synchronous, so none overlaps another."""
    recipe = yaml.safe_load((EXAMPLE / "run.yaml").read_text())
    rows = list(map(json.loads, (EXAMPLE / "train.jsonl").read_text().splitlines()))
    if 4 * steps > len(rows):
        raise typer.BadParameter(f"There are new images for {len(rows) // 4} steps.")
    environment = {name: recipe["environment"][name] for name in ("prompt", "rewards")}
    config = {name: recipe["config"][name] for name in ("model", "processor_kwargs")}
    config |= {"sampling": {"max_tokens": 3}}
    config |= {"steps": steps, "groups_per_step": 4, "group_size": 8, "max_staleness": 0, "shuffle": False}
    config |= {"optimizer": {"learning_rate": 2e-5}, "checkpoints": {"every": None}}
    return Work(environment, config | yaml.safe_load(settings), rows).without_flat_groups()


def main(
    steps: Annotated[int, Option(min=2, help="The first warms up, and is left out of the mean.")] = 2,
    micro_batch: Annotated[int, Option(min=1, help="TRL's.")] = 8,
    settings: Annotated[str, Option(help="Top-level run settings to replace, as a YAML mapping.")] = "{}",
    trl_environment: Annotated[Path, Option(help="TRL's virtual environment.")] = Path(".venv-trl"),
) -> None:
    work = work_of(steps, settings)
    print(apart(describe_machine)["hardware"])
    with (
        tempfile.TemporaryDirectory(prefix="coppice-benchmark-") as folder,
        closing(Sides(Path(folder), trl_environment)) as sides,
    ):
        # Its continuous batching takes no images.
        measured = [sides.service(work), sides.trl(work, TrlSettings(micro_batch, "plain", 1024))]
    print("\n| Trainer | First step, s | Later steps, s | Peak MiB |\n|---|---|---|---|")
    later = [fmean(each.series("step_seconds")[1:]) for each in measured]
    for each, seconds in zip(measured, later, strict=True):
        print(f"| {each.label} | {each.steps[0]['step_seconds']:.1f} | {seconds:.1f} | {each.peak_mb:,.0f} |")
    encoded = measured[0].series("images_encoded")
    print(
        f"Coppice is {later[1] / later[0]:.1f} times as fast. Images that it encoded in each step: {encoded}."
    )


if __name__ == "__main__":
    typer.run(main)
