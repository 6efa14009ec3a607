"""Stores a made-up run in the instance that the environment names, and prints its id.

python -m benchmarks.long_run_data STEPS
"""

import io
import os
import random
import sys
from typing import Any

import django

os.environ["DJANGO_SETTINGS_MODULE"] = "webapp.settings"
django.setup()

from django.db import connection, transaction  # noqa: E402

from tests.support.metrics import noisy_step  # noqa: E402
from trainer.metrics.names import STEP_METRICS  # noqa: E402
from webapp.accounts.services import instance_owner  # noqa: E402
from webapp.environments.services import Draft, create_dataset, create_environment  # noqa: E402
from webapp.insights.models import Tally  # noqa: E402
from webapp.runs.mixing import MixEntry  # noqa: E402
from webapp.runs.models import Checkpoint, Evaluation, Run, Step  # noqa: E402
from webapp.runs.services import launch_training, stop_run  # noqa: E402
from webapp.trajectories.models import Group, Rollout  # noqa: E402

GROUPS, SIZE = 2, 5


@transaction.atomic
def store_run(steps: int) -> Run:
    """It has every metric, ten rollouts a step, and an evaluation and a checkpoint every ten steps."""
    user, rng = instance_owner(), random.Random(0)
    dataset = create_dataset(name="words", file=io.BytesIO(b"prompt\nred\n"), filename="a.csv", user=user)
    draft = Draft(
        name="words", dataset=dataset, eval_dataset=dataset, spec={"rewards": [{"kind": "think_format"}]}
    )
    config = {"model": "made-up", "steps": steps, "groups_per_step": GROUPS, "group_size": SIZE}
    mix = [MixEntry(create_environment(draft, user=user))]
    run = stop_run(launch_training(name="long run", mix=mix, config=config, user=user))
    Run.objects.filter(pk=run.pk).update(step=steps, attempt=1)
    own, numbers, pinned = {"run": run, "attempt": 1}, range(1, steps + 1), run.first
    Step.objects.bulk_create((Step(**own, step=step, metrics=_metrics(step, rng)) for step in numbers), 1000)
    results = ((step, rng.gauss(0.8 - 0.5 / (1 + step / 100), 0.02)) for step in range(0, steps + 1, 10))
    Evaluation.objects.bulk_create(
        Evaluation(
            **own, step=step, tasks=200, reward_mean=mean, reward_low=mean - 0.06, reward_high=mean + 0.06
        )
        for step, mean in results
    )
    Checkpoint.objects.bulk_create(Checkpoint(**own, step=step, size_bytes=2**29) for step in numbers[9::10])
    played = {**own, "status": "trained", "environment": pinned, "task": 0}
    groups = Group.objects.bulk_create(
        (Group(**played, step=step, version=step - 1) for step in numbers for _ in range(GROUPS)), 2000
    )
    alike = {
        "scores": {},
        "messages": [],
        "info": {},
        "output_tokens": 1,
        "seconds": 1,
        "stop_reason": "stop",
    }
    Rollout.objects.bulk_create(
        (
            Rollout(run=run, group=group, index=at, reward=at % 2, **alike)
            for group in groups
            for at in range(SIZE)
        ),
        2000,
    )
    Tally.objects.create(run=run, trained=len(groups) * SIZE)
    return run


def _metrics(step: int, rng: random.Random) -> dict[str, Any]:
    others = {
        name: {"topic": rng.random()} if metric.series else rng.random()
        for name, metric in STEP_METRICS.items()
        if not name.startswith("environment_")
    }
    return dict.fromkeys(STEP_METRICS) | others | noisy_step(step, rng)


if __name__ == "__main__":
    print(store_run(int(sys.argv[1])).pk)
    with connection.cursor() as cursor:
        cursor.execute("ANALYZE")
