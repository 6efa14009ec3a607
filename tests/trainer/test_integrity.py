"""A checkpoint is used only if it is whole, and only with the model that it was trained from."""

import asyncio
import json
import shutil
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollouts import CoppiceError
from rollouts.modeling.files import MOVED_VARIABLE
from tests.support.models import save_tiny_model
from tests.support.training import train
from trainer.jobs.export import export_checkpoint
from trainer.store.integrity import CHECKSUMS_FILE, damage_of
from trainer.store.manifest import OPTIMIZER_FILE


async def saved(model, folder, **settings):
    run = await train(model, folder, steps=1, **settings)
    await run.save()
    return run.store.checkpoints[1]


@pytest.fixture(scope="module")
def checkpoint(tiny_model, tmp_path_factory):
    return asyncio.run(saved(tiny_model, tmp_path_factory.mktemp("run")))


def test_sha256sum_agrees_with_the_checksums_of_every_file(checkpoint):
    command = ["sha256sum", "--check", "--strict", CHECKSUMS_FILE]
    checked = subprocess.run(command, cwd=checkpoint, capture_output=True, text=True, check=True, timeout=60)
    others = {each.name for each in checkpoint.iterdir()} - {CHECKSUMS_FILE}
    assert set(checked.stdout.splitlines()) == {f"{name}: OK" for name in others}


@settings(max_examples=40, deadline=None, derandomize=True)
@given(data=st.data())
def test_any_changed_byte_or_lost_tail_is_found(checkpoint, data):
    files = sorted(each for each in checkpoint.iterdir() if each.name != CHECKSUMS_FILE)
    whole = (file := data.draw(st.sampled_from(files))).read_bytes()
    place = data.draw(st.integers(0, len(whole) - 1))
    rest = bytes([whole[place] ^ 1]) + whole[place + 1 :] if data.draw(st.booleans()) else b""
    try:
        file.write_bytes(whole[:place] + rest)
        assert file.name in damage_of(checkpoint, resuming=True)
        assert (damage_of(checkpoint) is None) == (file.name == OPTIMIZER_FILE)
    finally:
        file.write_bytes(whole)


@pytest.mark.parametrize("name", ["model.safetensors", OPTIMIZER_FILE, "coppice.json"])
def test_one_without_checksums_shows_a_file_that_was_cut_short(checkpoint, tmp_path, name):
    old = shutil.copytree(checkpoint, tmp_path / "old", ignore=shutil.ignore_patterns(CHECKSUMS_FILE))
    assert damage_of(old, resuming=True) is None
    (old / name).write_bytes((old / name).read_bytes()[:-30])
    assert name in damage_of(old, resuming=True)


async def test_a_damaged_checkpoint_is_neither_forked_nor_exported(checkpoint, tmp_path):
    damaged = shutil.copytree(checkpoint, tmp_path / "damaged")
    (weights := damaged / "model.safetensors").write_bytes(weights.read_bytes()[:-4] + bytes(4))
    with pytest.raises(CoppiceError, match=r"is damaged: model\.safetensors does not match"):
        await train(damaged, tmp_path / "fork")
    with pytest.raises(CoppiceError, match="is damaged"):
        export_checkpoint(damaged, tmp_path / "export")


CHANGES = {
    "model.safetensors": lambda base, other: shutil.copy(
        save_tiny_model(other, seed=5) / "model.safetensors", base
    ),
    "chat_template.jinja": lambda base, _: (base / "chat_template.jinja").write_text("{{ messages }}"),
}


@pytest.mark.parametrize("changed", CHANGES)
@pytest.mark.parametrize("lora", [None, {"rank": 2}], ids=["all", "lora"])
async def test_a_changed_base_is_refused_by_the_file_until_it_is_put_back(
    tiny_model, tmp_path, changed, lora
):
    base = shutil.copytree(tiny_model, tmp_path / "base")
    first = await saved(base, tmp_path / "run", lora=lora)
    CHANGES[changed](base, tmp_path / "other")
    refusal = f"has changed since step 1 was trained from it: {changed}"
    with pytest.raises(CoppiceError, match=refusal):
        await train(base, tmp_path / "rest", steps=2, lora=lora, resume_from=first)
    with pytest.raises(CoppiceError, match=refusal):
        export_checkpoint(first, tmp_path / "export")
    if lora:
        with pytest.raises(CoppiceError, match=refusal):
            await train(first, tmp_path / "fork", lora=lora)
    shutil.copy(tiny_model / changed, base)
    (base / "README.md").write_text("Notes change no model.")
    assert export_checkpoint(first, tmp_path / "export").logprob_gap < 1e-3


async def test_a_run_does_not_go_on_with_another_teacher(tiny_model, tmp_path):
    loss = {"name": "distill", "teacher": str(save_tiny_model(tmp_path / "teacher", seed=1))}
    first = await saved(tiny_model, tmp_path / "run", loss=loss)
    save_tiny_model(tmp_path / "teacher", seed=2)
    with pytest.raises(CoppiceError, match="teacher has changed since step 1"):
        await train(tiny_model, tmp_path / "rest", steps=2, loss=loss, resume_from=first)


async def test_a_forks_adapter_finds_its_parent_after_a_move(tiny_model, tmp_path, monkeypatch):
    old, new, lora = tmp_path / "old", tmp_path / "new", {"rank": 2, "stack": True}
    fork = await saved(await saved(tiny_model, old / "1", lora=lora), old / "2", lora=lora)
    moved = old.rename(new) / fork.relative_to(old)
    with pytest.raises(CoppiceError, match="no such folder"):
        export_checkpoint(moved, tmp_path / "export")
    monkeypatch.setenv(MOVED_VARIABLE, json.dumps({f"{old}/": f"{new}/"}))
    assert export_checkpoint(moved, tmp_path / "export").lineage.base == tiny_model
