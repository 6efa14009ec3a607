"""The commands, in this process, against a real web server. No worker takes the runs."""

import csv
import json
import threading
import zipfile

import pytest
from django.db import connection
from typer.testing import CliRunner

from coppice.connection import Connection
from webapp.cli import app
from webapp.environments.models import Dataset, Environment
from webapp.runs.models import Checkpoint, Evaluation, Export, Run, emit

RUN_FILE = """
environment: {dataset: rows.csv, rewards: [{kind: think_format}]}
config: {model: m}
"""


@pytest.fixture
def coppice(server, bearer, tmp_path, monkeypatch, settings):
    settings.COPPICE_HOME = tmp_path / "home"
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("coppice.following.POLL_SECONDS", 0.05)
    variables = {"COPPICE_URL": f"http://{server}", "COPPICE_TOKEN": bearer["Authorization"].split()[1]}

    def command(*arguments, code=0):
        result = CliRunner().invoke(app, list(map(str, arguments)), env=variables, catch_exceptions=False)
        assert result.exit_code == code, result.output
        return result.stderr if code and "--json" not in arguments else result.stdout

    return command


def test_a_key_launches_and_uploads_once(coppice, tmp_path):
    (tmp_path / "run.yaml").write_text(RUN_FILE)
    (tmp_path / "rows.csv").write_text("prompt\nred\n")
    launch = ("run", "run.yaml", "--key", "night 1", "--detach")
    assert coppice(*launch) == coppice(*launch) == f"{Run.objects.get().pk}\n"
    (tmp_path / "rows.csv").write_text("prompt\nblue\n")
    assert "other settings, code or data" in coppice(*launch, code=1)
    assert "--key takes" in coppice("run", "run.yaml", "--key", "", code=1)
    assert [model.objects.count() for model in (Dataset, Environment, Run)] == [1, 1, 1]


def test_list_pause_resume_and_stop(coppice, api, run, environment):
    name = "[/bold] " + "long " * 30 + "name"
    newer = api.create("runs/", name=name, environment=environment, config={"model": "other"})["id"]
    assert coppice("pause", run.pk) == f"Run {run.pk} is paused.\n"
    _, first, second = coppice("list").splitlines()
    assert name in first and second.split()[:6] == [str(run.pk), "A", "run", "paused", "0/40", "m"]
    assert [each["id"] for each in json.loads(coppice("list", "--json", "--limit", 1))] == [newer]
    filters = ("--status", "paused,failed", "--creator", "me", "--since", "2020-01-01")
    assert [each["id"] for each in json.loads(coppice("list", "--json", *filters))] == [run.pk]
    assert json.loads(coppice("resume", run.pk, "--json"))["status"] == "queued"
    assert coppice("stop", run.pk, "--wait") == f"Run {run.pk} is stopped.\n"
    assert "cannot be resumed" in coppice("resume", run.pk, code=1)
    assert "There is no run 999999" in coppice("stop", 999999, code=1)
    assert "status: " in coppice("list", "--status", "lost", code=1)


def test_follow_reads_past_an_old_pause_to_the_end(coppice, api, run):
    def finish():
        emit(run.pk, ("finding", {"step": 1, "title": "Most groups are flat"}))
        Run.objects.get().change(status="succeeded", step=1)
        connection.close()

    api.post(f"runs/{run.pk}/pause/")
    api.post(f"runs/{run.pk}/resume/")
    threading.Timer(0.5, finish).start()
    shown = coppice("follow", run.pk)
    assert "Finding at step 1: Most groups are flat" in shown and "The run succeeded after step 1." in shown
    events = [json.loads(line) for line in coppice("follow", run.pk, "--json").splitlines()]
    assert events == api.results(f"runs/{run.pk}/events/")
    Run.objects.get().change(status="failed", error="Out of memory")
    assert "Out of memory" in coppice("follow", run.pk, code=1)


def test_a_checkpoint_is_chosen_and_downloaded(coppice, run, checkpoint, tmp_path):
    command = ("export", "checkpoint", run.pk)
    Checkpoint.objects.create(run=run, attempt=1, step=6, relative_path="checkpoints/6", size_bytes=1)
    assert "It has: 3, 6." in coppice(*command, "--step", 4, code=1)
    assert "held-out reward" in coppice(*command, "--best", code=1)
    for step, reward in ((3, 0.9), (6, 0.2)):
        Evaluation.objects.create(run=run, attempt=1, step=step, tasks=1, reward_mean=reward)
    Export.objects.create(checkpoint=checkpoint, format="merged", status="succeeded")  # Its archive is gone.
    assert "not ready" in coppice(*command, "--best", "--timeout", 0, code=1)
    export = Export.objects.get(status="queued", checkpoint=checkpoint)
    export.folder.mkdir(parents=True)
    export.archive.write_bytes(content := bytes(range(256)) * 10_000)
    export.change(status="succeeded")
    saved = json.loads(coppice(*command, "--best", "--json"))
    (file,) = tmp_path.glob("run-*")
    assert (saved["path"], saved["export"], file.read_bytes()) == (str(file), export.pk, content)
    assert "--force" in coppice(*command, "--step", 3, code=1)
    assert "Saved" in coppice(*command, "--step", 3, "--force")


def test_a_checkpoint_is_unpacked_as_a_folder_that_replaces_nothing(coppice, run, checkpoint, tmp_path):
    for fields in ({"dtype": "bfloat16"}, {"dtype": "bfloat16", "outdated": True}, {}):
        export = Export.objects.create(checkpoint=checkpoint, format="merged", status="succeeded", **fields)
        export.folder.mkdir(parents=True)
        with zipfile.ZipFile(export.archive, "w") as archive:
            archive.writestr("config.json", json.dumps(fields))
    command = ("export", "checkpoint", run.pk, "--dtype", "bfloat16", "--folder", "model")
    assert "not both" in coppice(*command, "-o", "model.zip", code=1)
    assert json.loads(coppice(*command, "--json"))["path"] == str(tmp_path / "model")
    assert json.loads((tmp_path / "model/config.json").read_text()) == {"dtype": "bfloat16"}
    assert "Remove it" in " ".join(coppice(*command, "--force", code=1).split())
    assert {each.name for each in tmp_path.iterdir()} == {"home", "model"}


def test_a_push_is_awaited_and_downloads_nothing(coppice, run, checkpoint, tmp_path, monkeypatch):
    command = ("export", "checkpoint", run.pk, "--push", "team/router")
    assert "not ready" in coppice(*command, "--timeout", 0, code=1)
    done = {"status": "succeeded", "hub_url": "https://hub.invalid/team/router"}
    read = Connection.record
    monkeypatch.setattr(Connection, "record", lambda *request: read(*request) | done)
    assert json.loads(coppice(*command, "--json"))["hub_url"] == done["hub_url"]
    assert done["hub_url"] in coppice(*command, "--public")
    assert sorted(Export.objects.values_list("hub_visibility", flat=True)) == ["private", "public"]
    assert not list(tmp_path.glob("run-*"))


def test_rollouts_are_downloaded(coppice, run, store_group, tmp_path):
    store_group([0.0, 1.0], step=1)
    store_group([0.5], step=2)
    lines = coppice("export", "rollouts", run.pk, "--step", 1, "-o", "-").splitlines()
    assert [json.loads(line)["reward"] for line in lines] == [0.0, 1.0]
    coppice("export", "rollouts", run.pk, "--format", "csv", "--where", "step=2")
    with (tmp_path / f"run-{run.pk}-rollouts.csv").open(encoding="utf-8-sig") as file:
        assert [row["reward"] for row in csv.DictReader(file)] == ["0.5"]
    assert "step: " in coppice("export", "rollouts", run.pk, "--where", "step=last", code=1)
    assert len(list(tmp_path.glob("run-*"))) == 1, "A refused download leaves no file."
