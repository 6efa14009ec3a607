"""The part of `python -m benchmarks.behaviours cost` that runs in the instance which the environment names."""

import os
import random
import sys
import time
from itertools import accumulate
from statistics import median

import django

os.environ["DJANGO_SETTINGS_MODULE"] = "webapp.settings"
django.setup()

from django.db import transaction  # noqa: E402
from django.db.models import Sum  # noqa: E402
from django.db.models.functions import Length  # noqa: E402
from django.test import Client  # noqa: E402

from benchmarks.long_run_data import store_run  # noqa: E402
from rollouts.types import Group, Rollout, Score  # noqa: E402
from trainer.store.base import StepRecord  # noqa: E402
from webapp.accounts.services import instance_owner  # noqa: E402
from webapp.insights.behaviours.watcher import Watcher  # noqa: E402
from webapp.insights.models import BehaviourCounts  # noqa: E402

# Groups of eight, words in a rollout, and the seconds that such a step is taken to last.
SHAPES = ((4, 6, 0.2), (12, 6, 5), (32, 300, 10), (32, 3000, 60), (512, 300, 60))
WORDS = [f"w{rank}" for rank in range(20_000)]
ZIPF = list(accumulate(1 / (rank + 1) for rank in range(len(WORDS))))


def made_up(rng: random.Random, words: int) -> Rollout:
    reward, text = float(rng.random() < 0.5), " ".join(rng.choices(WORDS, cum_weights=ZIPF, k=words))
    return Rollout(
        [], completion=text, scores={"think_format": Score(reward)}, reward=reward, advantage=reward - 0.5
    )


def milliseconds(client: Client, path: str) -> float:
    times = []
    for _ in range(5):
        began = time.perf_counter()
        assert client.get(path).status_code == 200
        times.append(1000 * (time.perf_counter() - began))
    return median(times)


def main(steps: int) -> None:
    rng, client = random.Random(0), Client(headers={"host": "127.0.0.1"})
    client.force_login(instance_owner())
    print(
        "| Rollouts | Words each | Step, s | Steps counted | Each, ms | Of the run's time | Stored, MB | Tab, ms |"
    )
    print("|---|---|---|---|---|---|---|---|")
    for groups, words, seconds in SHAPES:
        run, watcher, counted = store_run(steps), Watcher(), 0
        pool = [Group(0, [made_up(rng, words) for _ in range(8)]) for _ in range(max(groups, 64))]
        for run.step in range(1, steps + 1):
            record = StepRecord(run.step, rng.sample(pool, groups), set(), [], {"step_seconds": seconds})
            spent = watcher.seconds_spent
            with transaction.atomic():
                watcher.watch(run, record)
            counted += watcher.seconds_spent > spent
        size = BehaviourCounts.objects.filter(run=run).aggregate(size=Sum(Length("names") + Length("rows")))[
            "size"
        ]
        spent, tab = watcher.seconds_spent, milliseconds(client, f"/runs/{run.pk}/behaviours/")
        print(
            f"| {8 * groups * steps:,} | {words} | {seconds} | {counted} of {steps} | {1000 * spent / counted:.0f} "
            f"| {spent / (steps * seconds):.1%} | {size / 1e6:.1f} | {tab:.0f} |",
            flush=True,
        )


if __name__ == "__main__":
    main(int(sys.argv[1]))
