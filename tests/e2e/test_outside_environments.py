import ast

import pytest
import yaml

import rollouts
from tests.support.instance import CUSTOM_PROVIDER, ENDED
from tests.support.waiting import wait_until


def connection_test(instance, **body):
    path = f"connection-tests/{instance.post('connection-tests/', **body)['id']}/"
    wait_until(lambda: instance.get(path)["status"] in ENDED, 60, lambda: instance.get(path))
    return instance.get(path)


def test_the_example_provider_uses_only_public_names():
    tree = ast.parse((CUSTOM_PROVIDER / "coppice_guessing.py").read_text())
    imports = [node for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    [ours] = [node for node in imports if node.module.startswith(("rollouts", "trainer", "webapp"))]
    assert ours.module == "rollouts" and {alias.name for alias in ours.names} <= set(rollouts.__all__)


@pytest.mark.full
def test_a_third_partys_provider_trains_in_a_mix(instance, environment, tiny_model, tmp_path):
    example = yaml.safe_load((CUSTOM_PROVIDER / "run.yaml").read_text())
    config = {"model": str(tiny_model), "steps": 2, "groups_per_step": 3, "group_size": 3}
    mix = [
        {"environment": example["environment"] | {"name": "guess"}, "weight": 2},
        {"environment": environment},
    ]
    run_file = {"environments": mix, "config": example["config"] | config | {"max_staleness": 0}}
    (tmp_path / "mixed.yaml").write_text(yaml.safe_dump(run_file))
    result = instance.command("run", tmp_path / "mixed.yaml")
    assert result.returncode == 0, result.stderr

    [run] = instance.results("runs/", name="mixed")
    guess, _ = run["environments"]
    steps = instance.results(f"runs/{run['id']}/metrics/")
    assert [step["environment_groups"] for step in steps] == [{"guess": 2, "vowels": 1}] * 2
    held_out = instance.results(f"datasets/{guess['eval_dataset']}/rows/")
    assert [row["data"]["number"] for row in held_out] == [5, 10, 15, 20]
    assert set(instance.results(f"runs/{run['id']}/evals/")[0]["environments"]) == {"guess", "vowels"}

    played = instance.results(f"runs/{run['id']}/rollouts/", step=1, environment=guess["environment"])
    assert [each["environment_name"] for each in played] == ["guess"] * 6
    rollout = instance.get(f"rollouts/{played[0]['id']}/")
    assert rollout["messages"][0]["content"].startswith("Guess my number")
    assert rollout["scores"]["environment"]["value"] == rollout["reward"]


def test_a_connection_is_tested_while_runs_hold_every_slot(instance, environment, tiny_model):
    runs = [instance.launch(environment, tiny_model, steps=10_000) for _ in range(2)]
    try:
        for run in runs:
            instance.wait_for(run, "running")
        test = connection_test(instance, provider={"kind": "guessing", "highest": 10})
        assert [instance.get(f"runs/{run}/")["status"] for run in runs] == ["running"] * 2
    finally:
        for run in runs:
            instance.post(f"runs/{run}/stop/")
    assert (test["status"], test["error"]) == ("succeeded", "")
    assert test["result"] == {
        "check": "It hides numbers from 1 to 10.",
        "tasks": 8,
        "held_out_tasks": 2,
        "first_prompt": [],
    }
