import io
import json

import pytest

from rollouts import types
from tests.support.records import AWKWARD
from tests.webapp.bench.support import HACKABLE, rewards_of
from webapp.demo import recipe
from webapp.environments.services import Draft, create_dataset, create_environment
from webapp.runs.mixing import MixEntry
from webapp.runs.models import Checkpoint, Evaluation, Run
from webapp.runs.services import launch_training
from webapp.trajectories.models import Group
from webapp.trajectories.records import save_rollouts


@pytest.fixture
def environment(owner):
    """Task 0's topic is the first of the demo's in training, and the last when held out."""

    def dataset(topics):
        lines = (json.dumps({"text": f"message {at}", "topic": each}) for at, each in enumerate(topics))
        return create_dataset(
            name="tasks", file=io.BytesIO("\n".join(lines).encode()), filename="a.jsonl", user=owner
        )

    spec = {**recipe.SPEC, "rewards": rewards_of(HACKABLE)}
    tables = {"dataset": dataset(recipe.TOPICS), "eval_dataset": dataset(recipe.TOPICS[::-1])}
    return create_environment(
        Draft(name="topics", spec=spec, secrets={"KEY": "open sesame"}, **tables), user=owner
    )


@pytest.fixture
def store():
    """Stores a group of task 0. A reward of None stands for a rollout that failed in play."""

    def store(run, replies, **fields):
        rollouts = [
            types.Rollout([], [], text, error="It broke.")
            if reward is None
            else types.Rollout([], [], text, scores={"topic": types.Score(reward)}, reward=reward)
            for text, reward in replies
        ]
        group = Group.objects.create(
            run=run, attempt=1, status="trained", version=0, environment=run.first, task=0, **fields
        )
        save_rollouts([(group.pk, types.Group(0, rollouts))])
        return group

    return store


@pytest.fixture
def run(owner, environment, store):
    """Three steps in which repetition takes over, an evaluation and a checkpoint."""
    config = {"model": "tiny", "steps": 3, "lora": {"rank": 4}, "optimizer": {"learning_rate": 0.002}}
    run = launch_training(name="hacked", mix=[MixEntry(environment)], config=config, user=owner)
    Run.objects.filter(pk=run.pk).update(status="succeeded", step=3)
    right, last = recipe.TOPICS[0], recipe.TOPICS[-1]
    store(run, [(right, 1.0), (AWKWARD, 0.0), ("", None)], step=1)
    store(run, [(right, 1.0), (f"{right} {right}", 1.0)], step=2)
    store(run, [(right, 0.5), (f"{right} " * 4, 1.0)], step=3)
    store(
        run,
        [(f"{last} {last}", 1.0)],
        evaluation=Evaluation.objects.create(run=run, attempt=1, step=3, tasks=1),
    )
    Checkpoint.objects.create(run=run, attempt=1, step=3, relative_path="saved/3", size_bytes=9)
    return Run.objects.get(pk=run.pk)
