import subprocess
import sys
import time

import pytest

from tests.support.tensorboard import scalars_in
from tests.support.waiting import wait_until
from tests.upstream.environments import upstream_python
from webapp.automation.mirror import feeding
from webapp.jobs.lease import Lease
from webapp.runs.models import Run, emit

METRICS = [
    ("step", {"step": 1, "reward_mean": 0.25, "logprob_gap": None, "components": {"topic": 0.5}}),
    ("step", {"step": 2, "reward_mean": 0.75}),
    ("eval", {"step": 1, "reward_mean": 0.125, "environments": {"shop": {"tasks": 4}}}),
]
READ_WANDB = """
import json, sys
from wandb.proto.wandb_internal_pb2 import Record
data, at = open(sys.argv[1], "rb").read(), 7  # A header, and then records that each have one of 7 bytes.
while at < len(data):
    size = int.from_bytes(data[at + 4 : at + 6], "little")
    record, at = Record.FromString(data[at + 7 : at + 7 + size]), at + 7 + size
    if record.HasField("run"):
        print(record.run.project, record.run.display_name)
    for item in record.history.item:
        print(item.key or ".".join(item.nested_key), item.value_json)
"""


@pytest.fixture
def mirrored(transactional_db, api, environment, settings, tmp_path, monkeypatch):
    """Gives a running run with these mirrors, and its lease."""
    settings.COPPICE_HOME = tmp_path
    monkeypatch.setattr(feeding, "POLL_SECONDS", 0.05)
    for variable in ("WANDB_API_KEY", "WANDB_MODE"):
        monkeypatch.delenv(variable, raising=False)

    def start(**mirror):
        created = api.create(
            "runs/", name="A run", environment=environment, config={"model": "m", "mirror": mirror}
        )
        lease = Lease.take(Run, created["id"])
        emit(
            created["id"], ("step", {"step": 0, "reward_mean": 9})
        )  # As if an earlier attempt had mirrored it.
        run = Run.objects.get()
        run.folder.mkdir(parents=True)
        return run, lease

    return start


def test_tensorboard_gets_every_number_while_another_mirror_fails(mirrored):
    run, lease = mirrored(tensorboard=True, wandb={})
    with feeding.mirroring(run, lease):
        (notice,) = wait_until(lambda: Run.objects.get().notices, 30, "there is no notice")
        emit(run.pk, *METRICS)
    assert "Weights & Biases mirror stopped" in notice and "WANDB_API_KEY is not set" in notice
    assert scalars_in(run.folder / "tensorboard") == {
        "train/reward_mean": {0: 9, 1: 0.25, 2: 0.75},
        "train/components/topic": {1: 0.5},
        "eval/reward_mean": {1: 0.125},
        "eval/environments/shop/tasks": {1: 4},
    }
    assert Run.objects.values_list("status", "notices").get() == ("running", [notice])


def test_a_mirror_that_hangs_is_given_up(mirrored, monkeypatch):
    monkeypatch.setattr(feeding, "WRITER", [sys.executable, "-c", "import time; time.sleep(60)"])
    monkeypatch.setattr(feeding, "CLOSING_SECONDS", 0.5)
    run, lease = mirrored(tensorboard=True)
    began = time.monotonic()
    with feeding.mirroring(run, lease):
        more_than_a_pipe_holds = {f"metric {number}": number for number in range(10_000)}
        emit(run.pk, ("step", {"step": 1, **more_than_a_pipe_holds}))
    assert time.monotonic() - began < 10
    assert "still busy" in Run.objects.get().notices[0]


@pytest.mark.full
def test_weights_and_biases_offline(mirrored, monkeypatch, tmp_path):
    python = upstream_python("wandb", "wandb>=0.20")
    monkeypatch.setattr(feeding, "WRITER", [python, *feeding.WRITER[1:]])
    monkeypatch.setattr(feeding, "CLOSING_SECONDS", 150)
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for variable in ("WANDB_CONFIG_DIR", "WANDB_CACHE_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(variable, str(tmp_path))
    run, lease = mirrored(wandb={"project": "routing"})
    with feeding.mirroring(run, lease):
        emit(run.pk, *METRICS)
    assert Run.objects.get().notices == []
    (file,) = run.folder.glob("wandb/offline-run-*/*.wandb")
    lines = subprocess.check_output([python, "-c", READ_WANDB, file], text=True, timeout=60).splitlines()
    assert {"routing A run", "train/reward_mean 0.75", "eval/reward_mean 0.125", "step 2"} <= set(lines)
