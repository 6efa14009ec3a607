import pytest

from tests.support.instance import ENDED, VOWELS
from tests.support.waiting import wait_until


def ended(instance, path):
    wait_until(lambda: instance.get(path)["status"] in ENDED, 120, lambda: instance.get(path))
    job = instance.get(path)
    assert job["status"] == "succeeded", job["error"]
    return job


@pytest.mark.full
@pytest.mark.parametrize("lora", [{"rank": 4}, None], ids=["lora", "whole"])
def test_a_run_is_rescored_and_forked_with_another_reward(instance, tiny_model, lora):
    environment = instance.create_environment()
    run = instance.launch(environment, tiny_model, steps=2, lora=lora, optimizer={"learning_rate": 0.02})
    instance.wait_for(run, "succeeded")
    opposite = [{"kind": "python", "name": "vowels", "code": VOWELS.replace("return ", "return -")}]
    trial = instance.post(
        "reward-trials/", environment=environment, rewards=opposite, answer="ab", probe=False
    )
    instance.api.patch(f"environments/{environment}/", json={"rewards": opposite}).raise_for_status()
    rescore = instance.post("rescores/", run=run)
    checkpoint = instance.results(f"runs/{run}/checkpoints/")[-1]
    fork = instance.post(f"checkpoints/{checkpoint['id']}/forks/", config={"steps": 1})["id"]

    assert (
        ended(instance, f"reward-trials/{trial['id']}/")["result"]["groups"][0]["rollouts"][0]["reward"]
        == -0.5
    )
    ended(instance, f"rescores/{rescore['id']}/")
    summary = instance.get(f"rescores/{rescore['id']}/summary/")
    means = [each["reward_mean"] for each in instance.results(f"runs/{run}/metrics/")]
    trained = [each for each in summary["steps"] if not each["held_out"]]
    assert [each["before"] for each in trained] == pytest.approx(means)
    assert [-each["after"] for each in trained] == pytest.approx(means)
    assert summary["changes"]["flipped"] > 0

    instance.wait_for(fork, "succeeded")

    def replies(of, step):
        listed = instance.results(f"runs/{of}/rollouts/", eval_step=step)
        return {each["task"]: instance.get(f"rollouts/{each['id']}/")["completion"] for each in listed}

    assert replies(fork, 0) == replies(run, 2) != replies(run, 0)
    # What a fork saves must load too, though its base is another checkpoint.
    from rollouts.modeling.files import model_folder
    from rollouts.modeling.loading import load_module

    saved = model_folder(instance.results(f"runs/{fork}/checkpoints/")[-1]["path"])
    assert load_module(saved, "fork").num_parameters() == load_module(tiny_model, "base").num_parameters()
