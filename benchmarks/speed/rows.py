"""Which measurements each row of the table takes."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any

from benchmarks.speed.machine import apart
from benchmarks.speed.results import Measurement, Results
from benchmarks.speed.sides import Sides, TrlSettings
from benchmarks.speed.work import Work
from tests.support.models import save_tiny_model

STEPS = {
    "routing": 21,
    "flat": 21,
    "reasoning": 3,
    "agent": 4,
    "long": 2,
    "medium": 2,
    "async": 12,
    "overhead": 20,
    "scaling": 8,
}
FASTEST_TRL = {
    "routing": TrlSettings(16, "continuous", 4096),
    "reasoning": TrlSettings(8, "plain", 10_240),
    "agent": TrlSettings(2, "continuous", 24_576),
    "long": TrlSettings(1, "continuous", 16_384),
}
CHECKPOINT_STEPS = 10
PROMPT_EXAMPLES = {"long": 230, "medium": 20}
"""Of the routing task's first set of intents, they make prompts of 4,000 and 400 of SmolLM2's tokens."""


@dataclass
class Sitting:
    results: Results
    sides: Sides
    folder: Path
    task_files: dict[str, Path | None]
    wanted_sides: Sequence[str]
    steps: int | None
    settings: dict[str, Any]
    micro_batches: Sequence[int]
    generations: Sequence[str]
    plain_allocator: bool
    staleness: int
    tool_seconds: float | None

    def measure(self, rows: Sequence[str]) -> None:
        """The service goes first in all rows, so that it starts only once."""
        works = {row: self._work(row) for row in rows}
        for row, work in works.items() if "service" in self.wanted_sides else ():
            self._through_the_service(row, work)
        if "bare" in self.wanted_sides and "overhead" in works:
            self._keep("overhead/bare", self.sides.bare(works["overhead"]))
        for row in (row for row in rows if row in FASTEST_TRL and "trl" in self.wanted_sides):
            best = FASTEST_TRL[row]
            for size, generation in product(
                self.micro_batches or [best.micro_batch], self.generations or [best.generation]
            ):
                settings = replace(
                    best, micro_batch=size, generation=generation, plain_allocator=self.plain_allocator
                )
                self._keep(f"{row}/trl, {settings}", self.sides.trl(works[row], settings))

    def _work(self, row: str) -> Work:
        tasks = "gsm8k" if row == "reasoning" else "routing"
        if not (path := self.task_files[tasks]):
            raise SystemExit(
                f"The {row} row needs --{tasks}, which `python -m benchmarks.{tasks}_data` makes."
            )
        recipe = (
            "agent"
            if row in ("agent", "async", "scaling")
            else "reasoning"
            if row == "reasoning"
            else "routing"
        )
        work = Work.load(recipe, path).configured(steps=self.steps or STEPS[row])
        if recipe == "routing":
            work = work.with_its_own_topics()
        if row in ("routing", "flat"):
            work = work.configured(checkpoints={"every": CHECKPOINT_STEPS})
        if row in PROMPT_EXAMPLES:
            work = work.with_examples(PROMPT_EXAMPLES[row]).without_flat_groups()
        if row in ("async", "scaling"):
            work = work.as_short_agent()
        # A synchronous run samples the same tokens each time.
        if row in (*PROMPT_EXAMPLES, "async", "overhead", "scaling"):
            work = work.configured(max_staleness=0)
        return work.configured(**self.settings)

    def _through_the_service(self, row: str, work: Work) -> None:
        if row == "flat":
            works = {"routing-unskipped": work.without_flat_groups()}
        elif row == "async":
            work = work.waiting_for(self.tool_seconds or self._compute_seconds(work))
            works = {"async-off": work, "async-on": work.configured(max_staleness=self.staleness)}
        elif row == "scaling":
            model = self.settings.get("model") or apart(save_tiny_model, self.folder / "tiny")
            work = work.configured(model=str(model)).with_tool(turns=4)
            few = work.with_tool(turns=50).configured(
                steps=2, groups_per_step=1, group_size=4, engine={"cache_tokens": 16_384}
            )
            works = {
                "scaling": work,
                "scaling-steps": work.configured(steps=10 * work.config["steps"]),
                "scaling-groups": work.configured(groups_per_step=10 * work.config["groups_per_step"]),
                "scaling-turns": work.with_tool(turns=40),
                "scaling-cached": few,
                "scaling-uncached": few.configured(groups_per_step=10),
            }
        else:
            works = {row: work}
        for name, each in works.items():
            self._keep(f"{name}/service", self.sides.service(each))

    def _compute_seconds(self, work: Work) -> float:
        return self._keep("async-no-wait/service", self.sides.service(work.configured(steps=2))).seconds

    def _keep(self, name: str, measured: Measurement) -> Measurement:
        self.results.measurements[name] = measured
        self.results.save()
        print(f"\n{name}: {measured.seconds:.2f} s a step, {measured.peak_mb:,.0f} MiB", file=sys.stderr)
        return measured
