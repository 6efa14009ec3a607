import json
import shutil
from types import SimpleNamespace

import pytest
from huggingface_hub import constants

from rollouts.errors import CoppiceError
from rollouts.modeling.adapters import adapter_base
from rollouts.modeling.files import model_folder
from rollouts.modeling.loading import context_length_of, load_module
from rollouts.modeling.trust import VARIABLE, is_trusted
from trainer.jobs.export import export_checkpoint
from trainer.memory.reading import read_shape
from trainer.store.manifest import Manifest, write_manifest

CODE = """
from pathlib import Path
from transformers import LlamaConfig, LlamaForCausalLM

Path({ran!r}).touch()

class OwnConfig(LlamaConfig):
    model_type = "own"

class OwnModel(LlamaForCausalLM):
    config_class = OwnConfig
"""


@pytest.fixture
def own_model(tiny_model, tmp_path, monkeypatch):
    """Its code leaves the file `ran` beside its folder."""
    monkeypatch.delenv(VARIABLE, raising=False)
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = shutil.copytree(tiny_model, tmp_path / "own")
    (folder / "own.py").write_text(CODE.format(ran=str(tmp_path / "ran")))
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    config = json.loads((folder / "config.json").read_text()) | {"model_type": "own", "auto_map": classes}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def test_a_models_code_runs_only_once_it_is_listed(own_model, tmp_path, monkeypatch):
    monkeypatch.setenv(VARIABLE, f"someone/else,{tmp_path}")
    for load in (lambda: load_module(own_model, "own"), lambda: context_length_of(own_model)):
        with pytest.raises(CoppiceError, match=VARIABLE):
            load()
    assert not (tmp_path / "ran").exists()

    monkeypatch.setenv(VARIABLE, str(own_model))
    load_module(own_model, "own").save_pretrained(checkpoint := tmp_path / "checkpoint")
    assert (tmp_path / "ran").exists() and read_shape(own_model).context_length == 2048
    assert type(load_module(checkpoint, "own")).__name__ == "OwnModel"
    (checkpoint / "own.py").write_text("print('something else')")
    assert not is_trusted(checkpoint)


def test_a_hub_model_is_trusted_by_its_name_and_not_by_its_code(own_model, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    listed, copy = (
        shutil.copytree(own_model, tmp_path / f"models--{owner}--own/snapshots/abc")
        for owner in ("us", "them")
    )
    for snapshot in (listed, copy):
        (snapshot.parents[1] / "refs").mkdir()
        (snapshot.parents[1] / "refs/main").write_text("abc")
    assert not is_trusted(listed)
    monkeypatch.setenv(VARIABLE, "us/own")
    assert is_trusted(listed) and not is_trusted(copy)


def test_code_is_downloaded_only_for_a_listed_model(own_model, tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    asked = {}

    def download(name, allow_patterns, **_):
        asked[name] = "*.py" in allow_patterns
        return own_model

    monkeypatch.setattr("rollouts.modeling.files.snapshot_download", download)
    monkeypatch.setenv(VARIABLE, "us/own")
    for name in ("us/own", "them/own"):
        model_folder(name)
    assert asked == {"us/own": True, "them/own": False}


def test_an_adapter_from_the_hub_cannot_name_a_folder(tiny_model, tmp_path):
    for folder in (local := tmp_path / "adapter", published := tmp_path / "snapshots/abc"):
        folder.mkdir(parents=True)
        (folder / "adapter_config.json").write_text(json.dumps({"base_model_name_or_path": str(tiny_model)}))
    assert adapter_base(local) == tiny_model
    with pytest.raises(CoppiceError, match="may not name a folder"):
        adapter_base(published)


def test_only_the_main_branch_of_a_listed_model_is_trusted(own_model, tmp_path, monkeypatch):
    snapshots, history = tmp_path / "models--us--own/snapshots", ["new", "old"]
    for commit in (*history, "proposed"):
        shutil.copytree(own_model, snapshots / commit)
    monkeypatch.setenv(VARIABLE, "us/own")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(
        "rollouts.modeling.files.snapshot_download", lambda _, revision, **__: snapshots / (revision or "new")
    )
    monkeypatch.setattr(
        "rollouts.modeling.files.list_repo_commits",
        lambda _: [SimpleNamespace(commit_id=each) for each in history],
    )

    def base_at(revision):
        adapter = {"base_model_name_or_path": "us/own", "revision": revision}
        (tmp_path / "adapter_config.json").write_text(json.dumps(adapter))
        return adapter_base(tmp_path)

    for revision in ("refs/pr/1", "proposed"):
        with pytest.raises(CoppiceError, match=f"Revision '{revision}' is not one"):
            base_at(revision)
    assert not is_trusted(snapshots / "proposed")
    assert is_trusted(base_at(None)) and is_trusted(base_at("old"))
    history.clear()  # What has been seen once needs the hub no more.
    assert is_trusted(base_at("new")) and is_trusted(base_at("old"))


@pytest.mark.parametrize(
    ("file", "change"),
    [
        ("tokenizer_config.json", {"auto_map": {"AutoTokenizer": [None, "other/repo--x.Tok"]}}),
        ("tokenizer_config.json", {"auto_map": ["other/repo--x.Tok", None]}),
        ("config.json", {"text_config": {"auto_map": {"AutoConfig": "other/repo--own.OwnConfig"}}}),
    ],
    ids=["tokenizer", "list", "nested"],
)
def test_a_checkpoint_that_names_other_code_is_not_trusted(own_model, tmp_path, monkeypatch, file, change):
    monkeypatch.setenv(VARIABLE, str(own_model))
    checkpoint = shutil.copytree(own_model, tmp_path / "checkpoint")
    assert is_trusted(checkpoint)
    (checkpoint / file).write_text(json.dumps(json.loads((checkpoint / file).read_text()) | change))
    assert not is_trusted(checkpoint)


def test_a_listed_models_checkpoint_can_be_exported(own_model, tmp_path, monkeypatch):
    monkeypatch.setenv(VARIABLE, str(own_model))
    checkpoint = shutil.copytree(own_model, tmp_path / "checkpoint")
    write_manifest(checkpoint, Manifest(1, str(own_model), None, 0, None))
    export_checkpoint(checkpoint, tmp_path / "export")
    assert type(load_module(tmp_path / "export", "own")).__name__ == "OwnModel"
