"""Held-out reward of the warm-start tutorial: RL alone, demonstrations alone, and one after the other."""

import tempfile
from pathlib import Path
from typing import Any

import typer
import yaml

import coppice
from tests.support.instance import Instance

EXAMPLE = Path(__file__).parents[1] / "examples" / "text_to_sql"
SFT = {"epochs": 4, "groups_per_step": 4, "optimizer": {"learning_rate": 1e-4}}


def main(seeds: int = 3, rl_steps: int = 20, sft_epochs: int = 4) -> None:
    recipe = yaml.safe_load((EXAMPLE / "warm_start.yaml").read_text())
    settings = recipe["environment"] | {"files": {"shop": EXAMPLE / "project" / "shop"}}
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
        for seed in range(seeds):
            alone = train(steps=rl_steps, seed=seed)
            warmed = train(**SFT | {"epochs": sft_epochs}, loss=loss, seed=seed)
            both = train(model=warmed.checkpoints()[-1]["path"], steps=rl_steps, seed=seed)
            results = [alone.evals()[0], *(run.evals()[-1] for run in (alone, warmed, both))]
            print(
                f"| {seed} | {' | '.join(format(each['reward_mean'], '.2f') for each in results)} |",
                flush=True,
            )


if __name__ == "__main__":
    typer.run(main)
