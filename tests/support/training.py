"""Runs the real loop on a tiny model, without the service."""

from contextlib import asynccontextmanager

from rollouts.collection.mixture import Source
from rollouts.environment import EnvironmentSpec
from rollouts.prompts.tasks import Tasks
from rollouts.schema import parse
from tests.support.scripted import python_reward
from trainer.config import RunConfig
from trainer.config.changes import Effect
from trainer.jobs.training import TrainingJob, open_training
from trainer.store.memory import MemoryStore

LOWER_CASE = "def reward(completion):\n    return sum(c.isascii() and c.islower() for c in completion) / 20"
ROWS = [{"word": word} for word in ("red", "green", "blue", "hello", "world", "tool", "name")]


def environment(code=LOWER_CASE, **spec):
    defaults = {"prompt": {"system": "name a colour", "user": "{{ word }}"}, "rewards": [python_reward(code)]}
    return parse(EnvironmentSpec, {**defaults, **spec})


@asynccontextmanager
async def training(
    model, folder, spec=None, *, held_out=False, store=None, resume_from=None, changed=Effect.NONE, **settings
):
    """`spec` is an environment to play over `ROWS`, or a list of sources."""
    spec = spec or environment()
    defaults = {"model": str(model), "steps": 3, "groups_per_step": 2, "group_size": 4}
    defaults |= {"sampling": {"max_tokens": 6}, "optimizer": {"learning_rate": 1e-2}}
    defaults |= {"engine": {"kind": "torch"}, "precision": "float32"}  # Beside a GPU, `auto` is otherwise.
    tasks = None if isinstance(spec, list) else Tasks("words", ROWS, spec)
    config = parse(RunConfig, {**defaults, **settings})
    sources = spec if isinstance(spec, list) else [Source("words", spec, tasks, tasks if held_out else None)]
    job = TrainingJob(
        config,
        sources,
        lambda step: folder / f"step-{step}",
        folder / "weights",
        resume_from,
        changed=changed,
    )
    async with open_training(job, store or MemoryStore()) as opened:
        yield opened


async def train(*args, **kwargs):
    async with training(*args, **kwargs) as opened:
        await opened.run()
    return opened


def series(run, metric):
    return [step.metrics[metric] for step in run.store.steps]
