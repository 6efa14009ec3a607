"""What is trained in each measurement. Every side is given the same `Work`."""

import random
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any, Self

import yaml

from benchmarks.speed.slow_tool import latency
from webapp.tables.read import read_table

RECIPES = Path(__file__).parents[1] / "recipes"
# The advantages that it gives a flat group are about 1e-5, so the run learns as before, but has nothing to skip.
JITTER = "import random\n\ndef reward(completion):\n    return 1e-9 * random.random()\n"


@dataclass(frozen=True)
class Work:
    environment: dict[str, Any]
    config: dict[str, Any]
    rows: list[dict[str, Any]]

    @classmethod
    def load(cls, recipe: str, tasks: Path) -> Self:
        """The tasks are shuffled here, and by neither trainer, so that both meet them in one order."""
        found = yaml.safe_load((RECIPES / f"{recipe}.yaml").read_text())
        with tasks.open("rb") as file:
            rows = list(read_table(file, tasks.name).rows)
        random.Random(0).shuffle(rows)
        return cls(
            found["environment"], found["config"] | {"shuffle": False, "checkpoints": {"every": None}}, rows
        )

    def configured(self, **settings: Any) -> Self:
        return replace(self, config=self.config | settings)

    def without_flat_groups(self) -> Self:
        rewards = [*self.environment["rewards"], {"kind": "python", "name": "jitter", "code": JITTER}]
        return replace(self, environment=self.environment | {"rewards": rewards})

    def with_tool(self, **settings: Any) -> Self:
        return replace(
            self, environment=self.environment | {"provider": self.environment["provider"] | settings}
        )

    def as_short_agent(self) -> Self:
        """The agent's work cut down to what can be trained for many steps: one instant turn and no long prompt."""
        short = replace(self, environment=self.environment | {"prompt": {"user": "{{ text }}"}})
        return short.with_tool(turns=1, median_seconds=0).configured(sampling={"max_tokens": 4})

    def waiting_for(self, seconds: float) -> Self:
        """With a tool whose slowest call in a step of one turn takes that long, on average."""
        groups, size = self.config["groups_per_step"], self.config["group_size"]
        slowest = fmean(
            max(
                latency(1, step * groups + group, 0, call + 1)
                for group in range(groups)
                for call in range(size)
            )
            for step in range(self.config["steps"])
        )
        return self.with_tool(median_seconds=seconds / slowest)
