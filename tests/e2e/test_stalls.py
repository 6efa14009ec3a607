import pytest

from tests.support.waiting import wait_until

NEVER_RETURNS = "import time\n\ndef reward(completion):\n    time.sleep(3600)\n"


@pytest.mark.full
@pytest.mark.timeout(600)
def test_a_reward_that_hangs_is_named_with_its_stacks_and_fails_the_run(instance, tiny_model):
    reward = {"kind": "python", "name": "sleeper", "code": NEVER_RETURNS, "timeout": 3600}
    environment = instance.create_environment(rewards=[reward])
    run = instance.launch(environment, tiny_model, stall_minutes=0.5, max_restarts=0)
    wait_until(lambda: "'sleeper'" in instance.get(f"runs/{run}/health/")["moving"]["text"], 400, "No word.")
    error = instance.wait_for(run, "failed")["error"]
    assert error.startswith(
        "Nothing moved for 30.0 s. Its phase is 'Evaluating', and it awaits the reward 'sleeper'"
    )
    assert [log["name"] for log in instance.results(f"runs/{run}/logs/")] == ["attempt-1", "attempt-1-stacks"]
    stacks = instance.get(f"runs/{run}/logs/attempt-1-stacks/")["text"]
    assert "in run_until_complete" in stacks and "scorer.py" in stacks
    assert not instance.job_processes(run)
