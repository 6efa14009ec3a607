"""`revisit_flat_every`, on a real worker."""

from collections import Counter

import pytest

from tests.e2e.test_recovery import final_weights, kill_after
from tests.support.instance import VOWELS

pytestmark = pytest.mark.full
ROWS = [{"text": f"name a colour {number}", "flat": number < 3} for number in range(6)]
HALF_FLAT = f"""import time
{VOWELS.replace("def reward", "def vowels")}
def reward(completion, flat):
    time.sleep(0.3)  # So that the run lasts long enough to be killed, however fast the machine.
    return 1.0 if flat else vowels(completion) + len(completion) / 1000
"""


@pytest.fixture(scope="module")
def half_flat(instance):
    return instance.create_environment(
        dataset=instance.upload(ROWS), rewards=[{"kind": "python", "code": HALF_FLAT}]
    )


def check_rests(instance, run):
    groups = instance.results(f"runs/{run}/groups/", page_size=1000)
    plays = Counter(each["task"] for each in groups if each["step"])
    resting, teaching = ([plays[task] for task in tasks] for tasks in (range(3), range(3, 6)))
    assert min(resting) >= 2 and max(resting) < min(teaching), plays
    assert instance.get(f"runs/{run}/pass-rates/")["passed_over"] > 0
    assert "Flat tasks passed over" in instance.get(f"runs/{run}/health/")["learning"]["facts"]


def test_a_deterministic_run_that_is_killed_ends_with_the_same_weights(instance, half_flat, tiny_model):
    settings = {"deterministic": True, "revisit_flat_every": 3, "steps": 20, "checkpoints": {"every": 4}}
    alone, killed = (instance.launch(half_flat, tiny_model, **settings) for _ in range(2))
    kill_after(instance, killed, 6)
    assert final_weights(instance, killed) == final_weights(instance, alone)
    assert instance.get(f"runs/{killed}/")["attempt"] == 2
    check_rests(instance, killed)


def test_a_separate_collector_rests_flat_tasks(instance, half_flat, tiny_model):
    run = instance.launch(half_flat, tiny_model, placement="separate", revisit_flat_every=3, steps=20)
    instance.wait_for(run, "succeeded", seconds=300)
    check_rests(instance, run)
