"""Runs whose process is killed, and that go on by themselves."""

from pathlib import Path

import pytest

from tests.support.instance import ROWS, VOWELS
from tests.support.waiting import wait_until

DAWDLING = f"""
import asyncio, random

{VOWELS.replace("def reward", "def vowels")}

async def reward(completion):
    await asyncio.sleep(random.SystemRandom().random() / 10)
    return vowels(completion)
"""


@pytest.fixture(scope="module")
def dawdling(instance):
    return instance.create_environment(rewards=[{"kind": "python", "code": DAWDLING}])


def kill_after(instance, run, step):
    [job] = wait_until(lambda: instance.job_processes(run), 120, "the job has not started")
    instance.wait_for(run, step=step, seconds=300)
    job.kill()


def final_weights(instance, run):
    instance.wait_for(run, "succeeded", seconds=300)
    return (Path(instance.results(f"runs/{run}/checkpoints/")[-1]["path"]) / "model.safetensors").read_bytes()


@pytest.mark.full
def test_a_deterministic_run_that_is_killed_ends_with_the_same_weights(instance, dawdling, tiny_model):
    settings = {"deterministic": True, "steps": 48, "checkpoints": {"every": 8}, "eval": {"every": 5}}
    alone, killed = (instance.launch(dawdling, tiny_model, **settings) for _ in range(2))
    kill_after(instance, killed, 11)
    assert final_weights(instance, killed) == final_weights(instance, alone)
    record = instance.get(f"runs/{killed}/")
    assert record["attempt"] == 2 and "SIGKILL" in record["notices"][0]
    assert "Attempt 2 resumed from the checkpoint of step" in record["notices"][1]
    losses = [
        [(each["step"], each["loss"]) for each in instance.results(f"runs/{run}/metrics/")]
        for run in (alone, killed)
    ]
    assert losses[0] == losses[1] and any(loss for _, loss in losses[0])
    assert [each["step"] for each in instance.results(f"runs/{killed}/evals/")] == [*range(0, 48, 5), 48]


@pytest.mark.full
def test_an_asynchronous_run_that_is_killed_trains_each_task_once_an_epoch(instance, dawdling, tiny_model):
    settings = {"max_staleness": 2, "steps": 2 * len(ROWS), "checkpoints": {"every": 2, "keep": 2}}
    run = instance.launch(dawdling, tiny_model, **settings)
    kill_after(instance, run, 3)
    assert instance.wait_for(run, "succeeded", seconds=300)["attempt"] == 2
    rollouts = instance.results(f"runs/{run}/rollouts/", page_size=1000)
    trained = {each["group"]: each["task"] for each in rollouts if each["step"]}
    assert sorted(trained.values()) == sorted(4 * list(range(len(ROWS))))
    assert max(each["staleness_max"] for each in instance.results(f"runs/{run}/metrics/")) <= 2
    assert instance.get(f"runs/{run}/ledger/")["unaccounted"] == 0
    assert len(instance.results(f"runs/{run}/checkpoints/")) <= 3
