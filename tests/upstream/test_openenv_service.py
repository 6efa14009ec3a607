"""Training runs on real OpenEnv environments, through the whole service."""

import pytest

from tests.support.instance import VOWELS
from tests.support.waiting import wait_until
from tests.upstream.environments import free_port
from tests.upstream.openenv_support import SERVERS, harness_example, openenv_serving

pytestmark = [pytest.mark.full, pytest.mark.timeout(1500)]
# A model with random weights solves nothing, so this is what tells its rollouts apart.
REWARDS = [{"kind": "python", "name": "vowels", "code": VOWELS}]


@pytest.fixture(scope="module")
def url():
    port = free_port()
    with openenv_serving(SERVERS, port):
        yield f"http://127.0.0.1:{port}"


def launch(instance, model, provider, *, steps=2, held_out=2, **fields):
    provider = {**provider, "tasks": 100, "held_out_tasks": held_out}
    environment = instance.post("environments/", name="openenv", provider=provider, **fields)["id"]
    return instance.launch(environment, model, steps=steps)


def finished(instance, run):
    """The rollouts of each step of a run that must succeed, and must have moved the weights."""
    record = instance.wait_for(run, seconds=300)
    assert record["status"] == "succeeded", record["error"]
    assert any(step["grad_norm"] > 0 for step in instance.results(f"runs/{run}/metrics/"))
    return rollouts_of(instance, run)


def rollouts_of(instance, run):
    steps = range(1, instance.get(f"runs/{run}/")["step"] + 1)
    return [each for step in steps for each in instance.results(f"runs/{run}/rollouts/", step=step)]


def trained_calls(instance, rollout):
    return [call["trained"] for call in instance.get(f"rollouts/{rollout['id']}/")["calls"]]


def test_a_step_environment_trains(instance, tiny_model, url):
    run = launch(instance, tiny_model, {"kind": "openenv", "url": f"{url}/echo"})
    rollouts = finished(instance, run)
    assert len(rollouts) == 16 and all(rollout["reward"] >= 2 for rollout in rollouts)
    assert trained_calls(instance, rollouts[0]) == [True, True]
    assert [each["tasks"] for each in instance.results(f"runs/{run}/evals/")] == [2, 2]


def test_an_mcp_environment_trains(instance, tiny_model, url):
    provider = {"kind": "openenv", "url": f"{url}/counter", "observation_template": "{{ metadata.task }}"}
    rollouts = finished(instance, launch(instance, tiny_model, provider, rewards=REWARDS))
    assert len(rollouts) == 16 and all(rollout["reward"] is not None for rollout in rollouts)


@pytest.mark.parametrize(("mode", "trained"), [("white_box", [True]), ("loop_owning", [False, True])])
def test_a_harness_trains(instance, tiny_model, mode, trained):
    provider = harness_example(mode, agent_timeout=30)
    rollouts = finished(instance, launch(instance, tiny_model, provider, rewards=REWARDS))
    assert len(rollouts) == 16 and all(rollout["reward"] is not None for rollout in rollouts)
    assert trained_calls(instance, rollouts[0]) == trained


def test_killing_the_server_gives_no_false_zero_and_no_hang(instance, tiny_model):
    port = free_port()
    provider = {"kind": "openenv", "url": f"http://127.0.0.1:{port}/echo"}
    endless = {"steps": 100_000, "held_out": 0}

    def step_of(run):
        return instance.get(f"runs/{run}/")["step"]

    with openenv_serving(SERVERS, port):
        patient = launch(instance, tiny_model, provider, retries=12, retry_seconds=0.05, **endless)
        instance.wait_for(patient, step=2)
    with openenv_serving(SERVERS, port):
        instance.wait_for(patient, step=step_of(patient) + 4)
        instance.post(f"runs/{patient}/stop/")
        hasty = launch(instance, tiny_model, provider, retries=1, retry_seconds=0.05, **endless)
        instance.wait_for(hasty, step=2)
    record = instance.wait_for(hasty, seconds=60)
    assert record["status"] == "failed"
    assert "commonest cause" in record["error"] and "cannot be reached" in record["error"]
    wait_until(lambda: not instance.job_processes(hasty), 30, "the run's process is still there")
    # Every episode that the server finishes is worth 2 or more.
    assert all(rollout["reward"] >= 2 for rollout in rollouts_of(instance, patient))
    assert all(each["reward"] is None or each["reward"] >= 2 for each in rollouts_of(instance, hasty))
