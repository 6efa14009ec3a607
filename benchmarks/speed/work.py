"""What is trained in each measurement. Every side is given the same `Work`."""

import json
import random
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean
from typing import Any, Self

import yaml

from benchmarks.routing_data import INTENT_SETS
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
    held_out: list[dict[str, Any]] = field(default_factory=list)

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

    def with_its_own_topics(self) -> Self:
        """The routing recipe for whichever four labels the tasks have."""
        usual, own = list(INTENT_SETS[0].values()), sorted({row["label"] for row in self.rows})
        if set(own) == set(usual):
            return self
        text = json.dumps(self.environment).replace(", ".join(usual), ", ".join(own))
        text = text.replace(json.dumps(json.dumps(usual))[2:-2], json.dumps(json.dumps(own))[2:-2])
        return replace(self, environment=json.loads(text))

    def with_examples(self, count: int) -> Self:
        """The last tasks, with their labels, become part of the system prompt."""
        lines = [f"{json.dumps(row['text'])}: {row['label']}" for row in self.rows[-count:]]
        prompt = self.environment["prompt"]
        system = "\n".join([prompt["system"], "Examples:", *lines])
        return replace(
            self,
            environment=self.environment | {"prompt": prompt | {"system": system}},
            rows=self.rows[:-count],
        )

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
