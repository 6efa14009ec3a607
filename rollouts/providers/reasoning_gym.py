"""Tasks that the reasoning-gym package generates and scores."""

import asyncio
import os
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, ClassVar, Literal

from pydantic import Field, JsonValue, field_validator

from rollouts.errors import CoppiceError, InfrastructureError
from rollouts.policy import Policy
from rollouts.providers.base import Provider, ProviderSettings, Resources
from rollouts.redaction import shortened
from rollouts.rewards.builtin import END_OF_REASONING
from rollouts.sandbox.config import HostPath, Limits, SandboxSettings
from rollouts.sandbox.isolation import open_sandbox
from rollouts.sandbox.program import Program
from rollouts.types import Outcome, Row, Task

SEED_SPACING = 2**20
"""Task i of seed s is task 0 of seed s + i, so seeds must lie further apart than any size."""
BATCH = 20
BATCH_SECONDS = 600
_ANSWER = re.compile(r"<answer>((?:(?!<answer>).)*?)</answer>", re.DOTALL)


class ReasoningGymConfig(Limits, ProviderSettings):
    """The model answers generated puzzles, which reasoning-gym scores in a sandbox."""

    kind: Literal["reasoning_gym"] = "reasoning_gym"
    needs_prompt: ClassVar[bool] = False
    has_tasks: ClassVar[bool] = True
    has_reward: ClassVar[bool] = True
    generator: str = Field(min_length=1, max_length=200)
    """The name of one of its datasets, such as `chain_sum` or `countdown`."""
    options: dict[str, JsonValue] = {}
    """That generator's own settings, such as `{"max_terms": 3}`."""
    python: HostPath | None = None
    """The interpreter that has reasoning-gym. By default, the service's own."""
    size: int = Field(1000, ge=1, le=100_000)
    """How many tasks to generate for training."""
    held_out_size: int = Field(100, ge=0, le=100_000)
    """How many to generate for evaluation, from seeds that training never uses."""
    seed: int = Field(0, ge=0, le=2000)
    """Another number gives other tasks."""

    @field_validator("options")
    @classmethod
    def _leaves_seeds_to_us(cls, options: dict[str, JsonValue]) -> dict[str, JsonValue]:
        if {"seed", "size"} & set(options):
            raise ValueError("Set seed and size beside options, not within them.")
        return options

    @asynccontextmanager
    async def open(self, resources: Resources) -> AsyncIterator[Provider]:
        sandbox = await open_sandbox(SandboxSettings(python=self.python), resources.notify)
        code = Path(__file__).with_name("reasoning_gym_host.py").read_text()
        options = {"generator": self.generator, "options": self.options}
        # Some generators iterate over sets, and every collector must arrive at the same tasks.
        variables = {"PYTHONHASHSEED": "0"}
        label = f"reasoning-gym (in {sandbox.interpreter.executable})"
        async with Program(label, None, code, options, self, variables, sandbox) as program:
            yield ReasoningGym(self, program, sandbox.describe())


class ReasoningGym(Provider):
    def __init__(self, config: ReasoningGymConfig, program: Program, isolation: str) -> None:
        self._config, self._program, self._isolation = config, program, isolation
        self._generated: dict[int, dict[str, Any]] = {}
        self._regenerating = asyncio.Lock()
        # A scorer's deadline should measure its own work, and not its wait for a core.
        self._scoring = asyncio.Semaphore(os.cpu_count() or 1)

    async def tasks(self, *, held_out: bool) -> list[Row]:
        return await self._rows(self._seeds(held_out=held_out))

    async def play(self, task: Task, policy: Policy) -> Outcome:
        row = task.row | task.hidden
        entry = await self._entry(row)
        messages = task.messages
        if not any(message["role"] == "user" for message in messages):
            messages = [*messages, {"role": "user", "content": row["question"]}]
        reply = await policy.chat(messages)
        reward, info = await self._score(entry, final_answer(reply.text))
        return Outcome([*messages, reply.message], reply.finish_reason, info, reward)

    async def check(self) -> str:
        (row,) = await self._rows(self._seeds(held_out=False)[:1])
        return (
            f"reasoning-gym {self._program.description} loads, {self._isolation}. "
            f"Its first task is: {shortened(row['question'], 500)}"
        )

    def _seeds(self, *, held_out: bool) -> range:
        config = self._config
        first = (2 * config.seed + held_out) * SEED_SPACING
        return range(first, first + (config.held_out_size if held_out else config.size))

    async def _rows(self, seeds: range) -> list[Row]:
        try:
            made = await self._generate(seeds, range(len(seeds)))
        except InfrastructureError as error:
            raise CoppiceError(f"Generator '{self._config.generator}' failed. {error}") from None
        self._generated.update(zip(seeds, made, strict=True))
        return [
            {"question": each["question"], "answer": each["answer"], "seed": seed}
            for seed, each in zip(seeds, made, strict=True)
        ]

    async def _entry(self, row: Row) -> str:
        """What the scorer needs. It is not stored, so a resumed run or another collector generates it again."""
        seed = row.get("seed")
        for seeds in (self._seeds(held_out=False), self._seeds(held_out=True)):
            if isinstance(seed, int) and seed in seeds:
                async with self._regenerating:  # A group's rollouts all ask at once.
                    if seed not in self._generated:
                        index = seeds.index(seed)
                        (self._generated[seed],) = await self._generate(seeds, range(index, index + 1))
                if self._generated[seed]["question"] == row.get("question"):
                    return str(self._generated[seed]["entry"])
        raise CoppiceError(
            "reasoning_gym plays only the tasks that it generates, and this row's seed does not give its "
            "question. Remove the datasets, and install the same reasoning-gym on every worker."
        )

    async def _generate(self, seeds: range, indices: range) -> list[dict[str, Any]]:
        made: list[dict[str, Any]] = []
        async with self._program.process() as process:
            for start in indices[::BATCH]:
                stop = min(indices.stop, start + BATCH)
                arguments = {"seed": seeds.start, "size": len(seeds), "start": start, "stop": stop}
                made += await process.exchange({"method": "generate", "arguments": arguments}, BATCH_SECONDS)
        return made

    async def _score(self, entry: str, answer: str) -> tuple[float, dict[str, Any]]:
        """In a fresh process, since some scorers execute the answer. One that breaks its scorer is wrong."""
        async with self._scoring, self._program.process() as process:
            try:
                return await process.ask("score", entry=entry, answer=answer), {"answer": answer}
            except InfrastructureError as error:
                return 0.0, {"answer": answer, "scorer_error": str(error)}


def final_answer(reply: str) -> str:
    """What the last `<answer>` tags hold or, without them, all that follows any reasoning."""
    said = END_OF_REASONING.split(reply)[-1]
    answers: list[str] = _ANSWER.findall(said)
    return (answers[-1] if answers else said).strip()
