"""A throw-away instance of the whole service, driven through its REST API."""

import json
import math
import platform
import tempfile
import time
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import yaml
from websockets.sync.client import connect

from tests.support.instance import ENDED, Instance

ROUTING = Path(__file__).parent / "recipes" / "routing.yaml"
RUN_SECONDS = 6 * 3600
GOAL = 0.8


@dataclass(frozen=True)
class Result:
    steps: list[dict[str, Any]]
    evaluations: list[dict[str, Any]]

    def series(self, metric: str) -> list[Any]:
        return [step[metric] for step in self.steps if step[metric] is not None]


class Service:
    def __init__(self, instance: Any, recipe: Path, tasks: Path, held_out: Path | None) -> None:
        self._instance = instance
        self._recipe = yaml.safe_load(recipe.read_text())
        datasets = {
            "dataset": self._upload(tasks),
            "eval_dataset": self._upload(held_out) if held_out else None,
        }
        self._environment = instance.post(
            "environments/", name=recipe.stem, **self._recipe["environment"] | datasets
        )

    def train(self, **settings: Any) -> Result:
        """Runs the recipe with some of its top-level settings replaced."""
        config = {**self._recipe["config"], **settings}
        run = self._instance.post(
            "runs/", name="benchmark", environment=self._environment["id"], config=config
        )
        steps = list(follow(self._instance, run["id"]))
        return Result(steps, self._instance.results(f"runs/{run['id']}/evals/"))

    def _upload(self, path: Path) -> int:
        files = {"file": (path.name, path.read_bytes())}
        response = self._instance.api.post("datasets/", data={"name": path.stem}, files=files)
        if not response.is_success:
            raise SystemExit(f"{path}: {response.text}")
        return int(response.json()["id"])


def follow(instance: Any, run: int) -> Generator[dict[str, Any], None, None]:
    """Each step's metrics as a viewer gets them, until the run has succeeded."""
    url = f"ws{instance.url.removeprefix('http')}/ws/runs/{run}/"
    with connect(url, additional_headers=instance.headers, proxy=None, ping_timeout=None) as socket:
        while True:
            event = json.loads(socket.recv(RUN_SECONDS))
            if event["type"] == "step":
                yield event
            elif event["type"] == "status" and event["status"] in ENDED:
                break
    if event["status"] != "succeeded":
        raise SystemExit(f"The run is {event['status']}. {event['error']}")


@contextmanager
def running_service(recipe: Path, tasks: Path, held_out: Path | None = None) -> Iterator[Service]:
    print(
        f"{platform.machine()}, {psutil.cpu_count()} cores, {psutil.virtual_memory().total / 2**30:.0f} GiB"
    )
    with (
        tempfile.TemporaryDirectory(prefix="coppice-benchmark-") as folder,
        Instance(Path(folder) / "home") as instance,
    ):
        yield Service(instance, recipe, tasks, held_out)


def time_to_goal(instance: Any, run: int, began: float) -> float:
    """The seconds from `began` to the first held-out reward of `GOAL`. Infinite if the run ends without one."""
    while time.monotonic() < began + RUN_SECONDS:
        has_ended = instance.get(f"runs/{run}/")["status"] in ENDED
        if max(held_out_rewards(instance, run), default=0) >= GOAL:
            return time.monotonic() - began
        if has_ended:
            break
        time.sleep(1)
    return math.inf


def held_out_rewards(instance: Any, run: int) -> list[float]:
    return [each["reward_mean"] for each in instance.results(f"runs/{run}/evals/")]
