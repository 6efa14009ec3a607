"""An export from its request to its archive, its card and the hub. The job runs in this process."""

import re
import zipfile

import pytest
from huggingface_hub import constants

from rollouts.errors import CoppiceError
from rollouts.modeling.adapters import widen_module
from rollouts.modeling.loading import load_module
from tests.support.checkpoints import gap, logprobs, save_checkpoint
from tests.support.families import load_plain, save_family
from tests.webapp.environments.mock_hub import WRITE_TOKEN, commit_of, mock_hub
from tests.webapp.projects.conftest import person
from webapp.execution.kinds.export import perform
from webapp.jobs.lease import Lease
from webapp.projects.models import AuditEntry
from webapp.runs.models import Checkpoint, Export, Run

LORA = {"r": 4, "target_modules": ["q_proj"]}
NAME = "team/router"


@pytest.fixture(autouse=True)
def _home(settings, tmp_path, monkeypatch):
    settings.COPPICE_HOME = tmp_path / "home"
    monkeypatch.setattr("webapp.execution.kinds.export.share_the_machine", lambda _: None)


@pytest.fixture
def lora_checkpoint(checkpoint):
    Run.objects.update(config=checkpoint.run.config | {"lora": {"rank": 4}})
    return Checkpoint.objects.get()


@pytest.fixture
def trained(lora_checkpoint, tiny_model):
    return logprobs(save_checkpoint(lora_checkpoint.path, load_plain(tiny_model), tiny_model, lora=LORA))


@pytest.fixture
def exported(api, checkpoint):
    def export(**body):
        job = Export.objects.get(pk=api.create(f"checkpoints/{checkpoint.pk}/exports/", **body)["id"])
        job.folder.mkdir(parents=True)
        perform(Lease.take(Export, job.pk, job.worker), [])
        Export.objects.filter(pk=job.pk).update(status="succeeded")
        with zipfile.ZipFile(job.archive) as archive:
            archive.extractall(job.folder / "unpacked")
        return api.get(f"exports/{job.pk}/").json(), job.folder / "unpacked"

    return export


@pytest.fixture
def hub(monkeypatch, tmp_path):
    monkeypatch.setenv("HF_TOKEN", WRITE_TOKEN)
    monkeypatch.setattr(constants, "HF_TOKEN_PATH", str(tmp_path / "no-token"))
    with mock_hub(monkeypatch) as server:
        yield server


def loaded_as_the_card_says(folder):
    names = {"folder": folder}
    exec(re.search(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.S)[1], names)
    return names["model"]


def test_the_gap_of_a_cast_is_in_the_record_the_card_and_the_page(exported, trained, run, client, owner):
    record, folder = exported(dtype="bfloat16")
    assert (record["dtype"], record["base_gap"]) == ("bfloat16", None) and 1e-3 < record["logprob_gap"] < 1
    assert f"by more than {record['logprob_gap']:.2g}." in (folder / "README.md").read_text()
    assert gap(logprobs(loaded_as_the_card_says(folder)), trained) < 0.2
    client.force_login(owner)
    page = client.get(f"/runs/{run.pk}/checkpoints/").text
    assert f"In bfloat16. Logprobs within {record['logprob_gap']:.3f}" in page


def test_the_card_loads_an_nf4_base_as_it_was_trained_on(exported, lora_checkpoint, tmp_path):
    base = save_family(tmp_path / "base", "qwen3_5")
    narrow = widen_module(load_module(base, "base", base_weights="nf4"))
    trained = logprobs(save_checkpoint(lora_checkpoint.path, narrow, base, lora=LORA, base_weights="nf4"))
    record, folder = exported(format="adapter")
    assert f"the gap is {record['base_gap']:.2g}." in (folder / "README.md").read_text()
    assert record["logprob_gap"] < 1e-3
    # What is left comes from arithmetic in bfloat16.
    assert gap(logprobs(loaded_as_the_card_says(folder)), trained) < record["base_gap"] / 5


def test_a_push_is_private_and_replaces_the_model_that_was_there(exported, trained, hub):
    record, folder = exported(hub_repository=NAME)
    assert hub.models[NAME] == {
        "private": True,
        "files": {file.name: file.read_bytes() for file in folder.iterdir()},
    }
    assert record["hub_url"] == f"{hub.url}/{NAME}/tree/{commit_of(NAME)}"
    assert NAME in AuditEntry.objects.get(record_type="export").detail

    others = {"notes.md": b"Ours.", "earlier/model.safetensors": b"Kept."}
    hub.models[NAME]["files"] |= others
    _, folder = exported(hub_repository=NAME, format="adapter")
    assert hub.models[NAME]["files"] == {file.name: file.read_bytes() for file in folder.iterdir()} | others
    assert gap(logprobs(loaded_as_the_card_says(folder)), trained) < 1e-4


def test_a_push_is_public_only_when_asked(exported, trained, hub):
    exported(hub_repository=NAME, hub_visibility="public")
    assert not hub.models[NAME]["private"]
    hub.models[NAME]["files"].clear()
    with pytest.raises(CoppiceError, match="exists and is public"):
        exported(hub_repository=NAME)
    assert not hub.models[NAME]["files"]


@pytest.mark.parametrize(("token", "cause"), [("", "needs HF_TOKEN"), ("hf_may_read", "may not write there")])
def test_a_push_without_the_right_fails_before_the_checkpoint_is_read(
    exported, hub, monkeypatch, token, cause
):
    monkeypatch.setenv("HF_TOKEN", token)
    hub.models[NAME] = {"private": True, "files": {}}
    with pytest.raises(CoppiceError, match=cause):
        exported(hub_repository=NAME)


def test_only_those_who_may_write_code_push(checkpoint, run):
    member = person("member", {run.project: "owner"})
    route, page = f"checkpoints/{checkpoint.pk}/exports/", f"/checkpoints/{checkpoint.pk}/export/new/"
    assert member.api.post(route, {"hub_repository": NAME}).status_code == 403
    assert 'name="hub_repository"' not in member.page.get(page).text
    assert "permission to write code, which" in member.page.post(page, {"hub_repository": NAME}).text
    assert member.page.post(page, {"dtype": "float16"}).status_code == 302
    assert list(Export.objects.values_list("format", "dtype", "hub_repository")) == [
        ("merged", "float16", "")
    ]
    coder = person("coder", {run.project: "member"}, writes_code=True)
    assert coder.page.post(page, {"hub_repository": NAME}).status_code == 302
    assert Export.objects.get(hub_repository=NAME).hub_visibility == "private"


def test_bad_options_are_refused_by_field(api, checkpoint):
    bodies = [("dtype", {"dtype": "int8"}), ("hub_repository", {"hub_visibility": "public"})]
    bodies += [("hub_repository", {"hub_repository": name}) for name in ("router", "a/b/c", "a/b..c", "a/b-")]
    for field, body in bodies:
        response = api.post(f"checkpoints/{checkpoint.pk}/exports/", body)
        assert (response.status_code, list(response.json())) == (400, [field])


def test_a_fork_of_a_full_fine_tune_has_no_adapter(api, environment, checkpoint, run):
    for _ in range(2):
        config = {"model": str(checkpoint.path), "lora": {"rank": 4}}
        fork = api.create("runs/", name="Fork", environment=environment, config=config)["id"]
        checkpoint = Checkpoint.objects.create(
            run_id=fork, attempt=1, step=1, relative_path="1", size_bytes=1
        )
        [problem] = api.post(f"checkpoints/{checkpoint.pk}/exports/", {"format": "adapter"}).json()["format"]
        assert f"a fork of run {run.pk}, which trained all weights" in problem
