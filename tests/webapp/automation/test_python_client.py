"""The Python client against a real web server. No worker takes the runs."""

import datetime
import zipfile

import numpy
import pyarrow
import pytest

import coppice
from webapp.environments.models import Dataset, Environment
from webapp.runs.models import Export, Run


@pytest.fixture
def remote(server, bearer):
    with coppice.Client(f"http://{server}", bearer["Authorization"].split()[1]) as client:
        yield client


def shorter(text):
    return text[:3]


def brevity(completion, text):
    return float(completion == shorter(text))


def look_up(word: str) -> str:
    """Finds a word."""
    return shorter(word)


def test_a_launch_uploads_once_and_its_mistakes_name_their_field(remote, api):
    row = {"text": "a\u2028é", "day": datetime.date(2024, 2, 29), "numbers": numpy.arange(2)}
    environment = {
        "dataset": [row],
        "eval_dataset": pyarrow.table({"text": ["b"]}),
        "prompt": "{{ text }}",
        "tools": [look_up],
        "rewards": [brevity, {"function": brevity, "name": "again", "weight": 0.5}],
    }
    first, second = (remote.launch(environment, {"model": "team/m"}, key="k") for _ in range(2))
    assert (first.id, first.name, first.status) == (second.id, "m", "queued")
    assert [model.objects.count() for model in (Dataset, Environment, Run)] == [2, 1, 1]
    stored = api.get(f"environments/{first.record['environment']}/").json()
    assert [(each["name"], each["weight"]) for each in stored["rewards"]] == [("brevity", 1), ("again", 0.5)]
    assert api.results(f"datasets/{stored['dataset']}/rows/")[0]["data"] == row | {
        "day": "2024-02-29",
        "numbers": [0, 1],
    }

    with pytest.raises(coppice.CoppiceError, match="other settings, code or data"):
        remote.launch(environment | {"dataset": [{"text": "c"}]}, {"model": "team/m"}, key="k")
    with pytest.raises(coppice.CoppiceError, match="dataset: Row 1, column 'blob'"):
        remote.create_environment("e", dataset=[{}, {"text": "a", "blob": b"x"}])
    with pytest.raises(coppice.ApiError, match=r"config\.stepz: .*'steps'") as refusal:
        remote.launch(stored["id"], {"model": "m", "stepz": 1})
    assert (refusal.value.status, list(refusal.value.fields)) == (400, ["config.stepz"])

    mix = [{"environment": stored["id"], "weight": 3}, {"environment": environment}]
    scoring = remote.launch(environments=mix, config={"model": "m"}, kind="evaluation")
    assert [each["weight"] for each in scoring.record["environments"]] == [3, 1]
    assert [each.id for each in remote.runs(page_size=1)] == [scoring.id, first.id]


def test_a_run_is_controlled_read_and_exported(remote, run, checkpoint, store_group, tmp_path, capsys):
    store_group([0.0, 1.0], step=1)
    store_group([0.5], step=2)
    found = remote.run(run.pk)
    assert [each["reward"] for each in found.rollouts(step=1)] == [0.0, 1.0]
    assert len(found.rollouts(limit=2)) == 2
    with pytest.raises(coppice.CoppiceError, match="no filter named 'stepp'"):
        found.rollouts(stepp=2)

    found.pause()
    found.wait()
    assert found.status == "paused" and "0/40  paused" in capsys.readouterr().err
    found.resume()
    assert found.status == "queued"
    Run.objects.get().change(status="failed", error="Out of memory")
    with pytest.raises(coppice.RunFailed, match="Out of memory"):
        found.wait(progress=False)

    export = Export.objects.create(checkpoint=checkpoint, format="merged", status="succeeded")
    export.folder.mkdir(parents=True)
    with zipfile.ZipFile(export.archive, "w") as archive:
        archive.writestr("config.json", "{}")
    assert found.export(tmp_path / "model")["id"] == export.pk
    assert (tmp_path / "model/config.json").read_text() == "{}"
    with pytest.raises(coppice.CoppiceError, match="is in use"):
        found.export(tmp_path / "model")


def test_a_folder_is_uploaded_and_a_key_covers_what_it_holds(remote, tmp_path, monkeypatch, settings):
    settings.COPPICE_HOME = tmp_path / "home"
    monkeypatch.chdir(tmp_path)
    (tmp_path / "shop").mkdir()
    (tmp_path / "shop/data.bin").write_bytes(b"\0\xff")
    environment = {"dataset": [{"prompt": "a", "text": "b"}], "rewards": [brevity], "files": ["shop"]}
    run = remote.launch(environment, {"model": "m"}, key="k")
    [archive] = remote.results("file-archives/")
    assert (
        remote.request("GET", f"environments/{run.record['environment']}/")["files_archive"]
        == archive["digest"]
    )
    assert remote.launch(environment, {"model": "m"}, key="k").id == run.id
    (tmp_path / "shop/data.bin").write_bytes(b"\0")
    with pytest.raises(coppice.CoppiceError, match="other settings, code or data"):
        remote.launch(environment, {"model": "m"}, key="k")
    with pytest.raises(coppice.CoppiceError, match=r"files: .*missing"):
        remote.create_environment("e", **environment | {"files": "missing"})
