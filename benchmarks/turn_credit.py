"""Steps to a fixed held-out reward under each `credit`, in a conversation whose every turn earns a reward."""

import asyncio
import random
import tempfile
from contextlib import AbstractAsyncContextManager, nullcontext
from pathlib import Path
from typing import Annotated, ClassVar

import typer

from rollouts import Outcome, Policy, Provider, Resources, Task
from rollouts.collection.mixture import Source
from rollouts.environment import EnvironmentSpec
from rollouts.prompts.tasks import Tasks
from rollouts.providers.single_turn import SingleTurnConfig
from rollouts.rewards.config import EnvironmentReward
from trainer.config import RunConfig
from trainer.jobs.training import TrainingJob, open_training
from trainer.store.base import EvalRecord
from trainer.store.memory import MemoryStore

TURNS = 5
WORDS = {
    "animal": "dog cat horse cow sheep lion tiger bear wolf fox rabbit mouse goat pig deer monkey",
    "fruit": "apple pear banana grape lemon cherry peach plum mango melon lime apricot fig berry papaya coconut",
    "color": "red blue green yellow purple pink black white brown gray violet crimson beige teal indigo cyan",
    "tool": "hammer saw drill wrench axe knife shovel pliers chisel rake spade screwdriver clamp file hoe mallet",
}
OPENING = [
    {"role": "system", "content": f"Sort each word. Reply with one of: {', '.join(WORDS)}."},
    {"role": "user", "content": "zebra"},
    {"role": "assistant", "content": "animal"},
]


class Sorting(Provider):
    """The model is given one word after another, and earns a share of 1 for each that it sorts rightly."""

    async def play(self, task: Task, policy: Policy) -> Outcome:
        messages, rewards = list(OPENING), []
        for word, kind in task.row["words"]:
            messages.append({"role": "user", "content": word})
            messages.append((reply := await policy.chat(messages)).message)
            rewards.append((reply.text.strip().lower() == kind) / TURNS)
        return Outcome(messages, turn_rewards=rewards)


class SortingConfig(SingleTurnConfig):
    """It borrows a registered kind, which saves installing a package."""

    needs_prompt: ClassVar[bool] = False

    def open(self, resources: Resources) -> AbstractAsyncContextManager[Provider]:
        return nullcontext(Sorting())


class Reached(Exception):
    pass


class UntilReached(MemoryStore):
    def __init__(self, target: float) -> None:
        super().__init__()
        self._target = target

    async def record_evaluation(self, record: EvalRecord) -> None:
        await super().record_evaluation(record)
        if (record.reward_mean or 0) >= self._target:
            raise Reached


def source() -> Source:
    """The held-out conversations have words that training never shows."""
    spec = EnvironmentSpec().model_copy(
        update={"provider": SortingConfig(), "rewards": [EnvironmentReward()]}
    )
    chance = random.Random(0)

    def tasks(part: slice, count: int) -> Tasks:
        words = [(word, kind) for kind, listed in WORDS.items() for word in listed.split()[part]]
        return Tasks("words", [{"words": chance.sample(words, TURNS)} for _ in range(count)], spec)

    return Source("sorting", spec, tasks(slice(11), 400), tasks(slice(11, None), 16))


async def curve(config: RunConfig, target: float) -> list[EvalRecord]:
    store = UntilReached(target)
    with tempfile.TemporaryDirectory(prefix="coppice-benchmark-") as name:
        job = TrainingJob(config, [source()], lambda step: Path(name) / str(step), Path(name) / "weights")
        async with open_training(job, store) as training:
            try:
                await training.run()
            except* Reached:
                pass
    return store.evaluations


def main(
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    target: float = 0.8,
    steps: int = 30,
    seeds: int = 3,
    learning_rate: float = 1e-5,
    credit: Annotated[list[str] | None, typer.Option(help="Both, unless set.")] = None,
) -> None:
    print(f"| Credit | Seed | Steps to {target} | Held-out reward at each step |\n|---|---|---|---|")
    for name in credit or ["rollout", "turn"]:
        for seed in range(seeds):
            settings = {
                "model": model,
                "steps": steps,
                "seed": seed,
                "groups_per_step": 2,
                "max_staleness": 0,
            }
            settings |= {"sampling": {"max_tokens": 3}, "eval": {"every": 1}, "checkpoints": {"every": None}}
            found = asyncio.run(
                curve(
                    RunConfig.model_validate(
                        settings
                        | {"advantage": {"credit": name}, "optimizer": {"learning_rate": learning_rate}}
                    ),
                    target,
                )
            )
            rewards = [each.reward_mean or 0 for each in found]
            took = found[-1].step if rewards[-1] >= target else f"over {steps}"
            print(
                f"| {name} | {seed} | {took} | {', '.join(f'{each:.2f}' for each in rewards)} |", flush=True
            )


if __name__ == "__main__":
    typer.run(main)
