"""Runs that go on after their end, through the whole service."""

from pathlib import Path

import pytest

pytestmark = pytest.mark.full


def final(instance, run):
    instance.wait_for(run, "succeeded", seconds=600)
    return instance.results(f"runs/{run}/checkpoints/")[-1]


def weights(checkpoint):
    return next(Path(checkpoint["path"]).glob("*model.safetensors")).read_bytes()


@pytest.mark.parametrize("lora", [None, {"rank": 4}], ids=["whole", "lora"])
def test_three_steps_extended_to_six_have_the_bits_of_six(instance, environment, tiny_model, lora):
    shared = {
        "deterministic": True,
        "lora": lora,
        "loss": {"kl_beta": 0.1},
        "optimizer": {"learning_rate": 0.01},
    }
    extended, whole = (instance.launch(environment, tiny_model, steps=steps, **shared) for steps in (3, 6))
    halfway = weights(final(instance, extended))
    instance.command("resume", extended, "--set", "steps=6", "--newest-revision", check=True)
    assert weights(final(instance, extended)) == weights(final(instance, whole)) != halfway
    ours, theirs = (
        [(each["step"], each["loss"], each["kl"]) for each in instance.results(f"runs/{run}/metrics/")]
        for run in (extended, whole)
    )
    assert ours == theirs and ours[-1][2] > 0
    assert instance.get(f"runs/{extended}/ledger/")["unaccounted"] == 0


def test_a_lora_fork_is_sampled_by_a_separate_collector_and_extended(instance, environment, tiny_model):
    parent = instance.launch(
        environment, tiny_model, steps=1, lora={"rank": 4}, optimizer={"learning_rate": 0.02}
    )
    config = {"steps": 1, "max_staleness": 0, "loss": {"kl_beta": 0.1}}
    fork = instance.post(f"checkpoints/{final(instance, parent)['id']}/forks/", config=config)["id"]
    final(instance, fork)
    instance.post(f"runs/{fork}/resume/", config={"steps": 2, "placement": "separate"})
    assert f'"{tiny_model}"' in (Path(final(instance, fork)["path"]) / "adapter_config.json").read_text()
    first, second = instance.results(f"runs/{fork}/metrics/")
    assert first["kl"] == 0 < second["kl"] and second["logprob_gap"] < 1e-4 and second["collectors"] == 1
