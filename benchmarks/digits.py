"""Held-out accuracy on handwritten digits before and after `examples/digits`, through the REST API."""

from pathlib import Path
from typing import Annotated

import typer
import yaml

from benchmarks.service import running_service

EXAMPLE = Path(__file__).parents[1] / "examples" / "digits"


def main(
    seed: Annotated[list[int] | None, typer.Option(help="0, 1 and 2, unless set.")] = None,
    data: Annotated[
        Path, typer.Option(help="A folder that the example's make_data.py has filled.")
    ] = EXAMPLE,
    settings: Annotated[
        str, typer.Option(help="Top-level run settings to replace, as a YAML mapping.")
    ] = "{}",
) -> None:
    with running_service(EXAMPLE / "run.yaml", data / "train.jsonl", data / "held_out.jsonl") as service:
        print("| Seed | Held-out accuracy at each evaluation | Gain | Images encoded | Minutes |")
        print("|---|---|---|---|---|")
        for each in seed or range(3):
            result = service.train(
                **{"seed": each, "checkpoints": {"every": None}, **yaml.safe_load(settings)}
            )
            curve = [evaluation["reward_mean"] for evaluation in result.evaluations]
            print(
                f"| {each} | {', '.join(f'{value:.2f}' for value in curve)} | {curve[-1] - curve[0]:+.2f} "
                f"| {sum(result.series('images_encoded'))} | {sum(result.series('step_seconds')) / 60:.1f} |",
                flush=True,
            )


if __name__ == "__main__":
    typer.run(main)
