import json
import zipfile

import pytest
import yaml

from tests.support.receiver import receiving
from tests.support.tensorboard import scalars_in
from tests.support.waiting import wait_until


@pytest.mark.full
def test_a_scripted_run_is_reported_mirrored_and_exported(instance, environment, tiny_model, tmp_path):
    config = {"model": str(tiny_model), "steps": 2, "groups_per_step": 2, "sampling": {"max_tokens": 4}}
    config["mirror"] = {"tensorboard": True}
    (tmp_path / "run.yaml").write_text(yaml.safe_dump({"environment": environment, "config": config}))
    with receiving() as receiver:
        webhook = instance.post("webhooks/", name="CI", url=receiver.url, events=["run.succeeded"])
        try:
            result = instance.command("run", tmp_path / "run.yaml", "--key", "scripted", timeout=200)
            assert result.returncode == 0, result.stderr
            wait_until(lambda: receiver.requests, 30, lambda: instance.results("webhook-deliveries/"))
        finally:
            instance.api.delete(f"webhooks/{webhook['id']}/")
    run = instance.results("launch-keys/", key="scripted")[0]["run"]
    assert run in [each["data"]["run"]["id"] for each in receiver.verified(webhook["secret"])]

    mirrored = scalars_in(instance.home / "runs" / str(run) / "tensorboard")
    assert (list(mirrored["train/reward_mean"]), list(mirrored["eval/reward_mean"])) == ([1, 2], [0, 2])

    result = instance.command("export", "checkpoint", run, "-o", tmp_path, "--json")
    assert result.returncode == 0, result.stderr
    with zipfile.ZipFile(json.loads(result.stdout)["path"]) as archive:
        assert any(name.endswith("config.json") for name in archive.namelist())
