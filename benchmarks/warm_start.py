"""Held-out reward of the warm-start tutorial: RL alone, demonstrations alone, and one after the other."""

import tempfile
from pathlib import Path
from typing import Annotated, Any

import typer
import yaml

import coppice
from tests.support.instance import Instance

EXAMPLE = Path(__file__).parents[1] / "examples" / "warm_start"
SFT = {"epochs": 4, "groups_per_step": 4, "optimizer": {"learning_rate": 1e-4}}


def main(
    seed: Annotated[list[int] | None, typer.Option(help="0, 1 and 2, unless set.")] = None, rl_steps: int = 20
) -> None:
    recipe = yaml.safe_load((EXAMPLE / "run.yaml").read_text())
    settings = recipe["environment"] | {
        "files": {"shop": EXAMPLE.parent / "text_to_sql" / "project" / "shop"}
    }
    settings |= {name: EXAMPLE / settings[name] for name in ("dataset", "eval_dataset")}
    shared = recipe["config"] | {"steps": None, "eval": {"every": None}, "checkpoints": {"every": None}}
    with (
        tempfile.TemporaryDirectory(prefix="coppice-benchmark-") as folder,
        Instance(Path(folder) / "home") as up,
    ):
        client = coppice.Client(up.url, up.token)
        environment = client.create_environment(recipe["name"], **settings)
        loss = {"name": "sft", "dataset": client.upload(EXAMPLE / "demonstrations.jsonl").id}

        def train(**config: Any) -> coppice.Run:
            run = client.launch(environment, shared | config)
            try:
                run.wait(progress=False)
            except coppice.RunFailed as error:
                if "flat" not in str(error):
                    raise
            return run

        print("| Seed | Untrained | RL alone | Demonstrations alone | Both |\n|---|---|---|---|---|")
        for each in seed or range(3):
            warmed = train(**SFT, loss=loss, seed=each)
            both = train(model=warmed.checkpoints()[-1]["path"], steps=rl_steps, seed=each)
            alone = train(steps=rl_steps, seed=each)
            results = [alone.evals()[0], *(run.evals()[-1] for run in (alone, warmed, both))]
            cells = " | ".join(format(result["reward_mean"], ".2f") for result in results)
            print(f"| {each} | {cells} |", flush=True)


if __name__ == "__main__":
    typer.run(main)
