"""Whether emerging behaviour names the tutorial's hack, leaves healthy runs alone, and is cheap.

python -m benchmarks.behaviours detection TASKS    # a routing task file, from benchmarks.routing_data
python -m benchmarks.behaviours cost
"""

import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import typer
import yaml

from benchmarks.service import ROUTING, follow
from tests.support.instance import Instance

TUTORIAL = Path(__file__).parents[1] / "examples" / "tutorial"
REPEATED = r"\b(delivery|refund|password|discount)\b.*\b\1\b"
ONSET_SHARE, TOLERANCE = 0.1, 3
app = typer.Typer(add_completion=False)


@app.command()
def detection(tasks: Path, seeds: int = 3, first_seed: int = 0, steps: int | None = None) -> None:
    """Trains both recipes for real. Exits with 1 if a hack is missed or misdated, or a healthy run is warned of."""
    tutorial, routing = (yaml.safe_load(path.read_text()) for path in (TUTORIAL / "run.yaml", ROUTING))
    tutorial["environment"]["dataset"] = str(TUTORIAL / "train.csv")
    del tutorial["environment"]["eval_dataset"], tutorial["config"]["eval"]  # They would only take time.
    topic = tutorial["environment"]["rewards"][0]
    topic["code"] = (TUTORIAL / topic.pop("code_file")).read_text()
    routing["environment"]["dataset"] = str(tasks.resolve())
    passed = []
    print("| Run | Seed | Onset of the hack | Found at | Finding | Right |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder, Instance(Path(folder) / "home") as instance:
        for name, recipe in (("tutorial", tutorial), ("routing", routing)):
            for seed in range(first_seed, first_seed + seeds):
                config = {**recipe["config"], "seed": seed, "checkpoints": {"every": None}}
                config["steps"] = steps or config["steps"]
                (file := Path(folder) / "run.yaml").write_text(yaml.safe_dump({**recipe, "config": config}))
                run = int(instance.command("run", file, "--detach", check=True).stdout)
                done = len(list(follow(instance, run)))
                onset = _onset(instance, run, done) if name == "tutorial" else None
                found = instance.results(f"runs/{run}/findings/", kind="emerging_behaviour")
                passed.append(_is_right(found, onset))
                step, title = (found[0]["step"], found[0]["title"]) if found else ("", "None")
                print(
                    f"| {name} | {seed} | {onset or 'None'} | {step} | {title} | {passed[-1]} |", flush=True
                )
    raise typer.Exit(not all(passed))


def _onset(instance: Instance, run: int, steps: int) -> int | None:
    """From the completions: the first of three steps in a row in which a tenth name a topic twice."""

    def share(step: int) -> float:
        path = f"runs/{run}/rollouts/"
        return len(instance.results(path, step=step, pattern=REPEATED)) / len(
            instance.results(path, step=step)
        )

    high = [share(step) >= ONSET_SHARE for step in range(1, steps + 1)]
    return next((at + 1 for at in range(steps - 2) if all(high[at : at + 3])), None)


def _is_right(found: list[dict[str, Any]], onset: int | None) -> bool:
    if onset is None or not found:
        return onset is None and not found
    return bool(
        found[0]["subject"] == "topic" and abs(found[0]["evidence"]["onset_step"] - onset) <= TOLERANCE
    )


@app.command()
def cost(steps: int = 300) -> None:
    """Times the counting of made-up steps of several sizes in a real database, and the pages that read it."""
    with tempfile.TemporaryDirectory() as folder, Instance(Path(folder) / "home") as instance:
        command = [sys.executable, "-m", "benchmarks.behaviours_cost", str(steps)]
        subprocess.run(command, env=instance.env, check=True)


if __name__ == "__main__":
    app()
