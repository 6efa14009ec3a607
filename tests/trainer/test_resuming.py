"""Checkpoints, and runs that go on from them."""

import asyncio
import random
import threading
from pathlib import Path

import pytest
import torch

from rollouts import CoppiceError
from rollouts.modeling import device
from rollouts.providers.single_turn import SingleTurn
from rollouts.types import Outcome
from tests.support.training import ROWS, environment, series, train, training
from trainer.learner import checkpoints
from trainer.store.manifest import OPTIMIZER_FILE, read_manifest
from trainer.store.memory import MemoryStore


def resumed_from(folder, groups_per_step=2):
    return {"resume_from": folder, "store": MemoryStore(read_manifest(folder), groups_per_step)}


def stored_bytes(folder):
    return next(folder.glob("*model.safetensors")).read_bytes()


async def dawdle(_, task, policy):
    """Takes one to three turns, with a random wait around each."""
    messages = list(task.messages)
    for _ in range(3):
        await asyncio.sleep(random.random() / 50)
        reply = await policy.chat(messages)
        messages += [reply.message, {"role": "user", "content": "more"}]
        if len(reply.text) % 3 == 0:
            break
    await asyncio.sleep(random.random() / 50)
    return Outcome(messages[:-1])


@pytest.mark.parametrize(
    ("spec", "settings"),
    [
        ({}, {"optimizer": {"learning_rate": 1e-2, "schedule": "cosine"}}),
        ({"max_concurrency": 3}, {"lora": {"rank": 2}, "flat_groups": "refill", "group_size": 2}),
    ],
    ids=["all-weights", "few-places"],
)
async def test_a_deterministic_run_ends_the_same_however_it_is_timed_or_resumed(
    tiny_model, tmp_path, monkeypatch, spec, settings
):
    monkeypatch.setattr(SingleTurn, "play", dawdle)
    shared = {"deterministic": True, "steps": 4, "checkpoints": {"every": 2}, "held_out": True, **settings}
    whole = await train(tiny_model, tmp_path / "whole", environment(**spec), **shared)
    again = await train(tiny_model, tmp_path / "again", environment(**spec), **shared)
    halfway, end = whole.store.checkpoints[2], stored_bytes(whole.store.checkpoints[4])
    rest = await train(tiny_model, tmp_path / "rest", environment(**spec), **shared, **resumed_from(halfway))
    assert stored_bytes(halfway) != end
    assert stored_bytes(again.store.checkpoints[4]) == end == stored_bytes(rest.store.checkpoints[4])
    assert series(rest, "logprob_gap") == series(whole, "logprob_gap")[2:]


async def test_each_task_is_consumed_once_though_collection_ran_ahead_of_the_checkpoint(
    tiny_model, tmp_path, monkeypatch
):
    play, store = SingleTurn.play, MemoryStore()

    async def hold_back_the_first(provider, task, policy):
        while task.index == 0 and len(store.steps) < 2:
            await asyncio.sleep(0.01)
        return await play(provider, task, policy)

    monkeypatch.setattr(SingleTurn, "play", hold_back_the_first)
    shared = {"steps": len(ROWS), "groups_per_step": 1, "max_staleness": 3, "shuffle": False}
    first = await train(tiny_model, tmp_path / "a", store=store, checkpoints={"every": 2}, **shared)
    saved = first.store.checkpoints[2]
    assert 0 in read_manifest(saved).consumed.except_for
    second = await train(tiny_model, tmp_path / "b", **shared, **resumed_from(saved, 1))
    steps = first.store.steps[:2] + second.store.steps
    assert sorted(group.task for step in steps for group in step.groups) == list(range(len(ROWS)))


async def test_training_goes_on_while_a_checkpoint_waits_for_the_disk(tiny_model, tmp_path, monkeypatch):
    synced, sync = threading.Event(), checkpoints._sync
    monkeypatch.setattr(checkpoints, "_sync", lambda path: synced.wait(120) and sync(path))
    async with training(tiny_model, tmp_path, steps=4, checkpoints={"every": 2}) as run:
        running = asyncio.create_task(run.run())
        async with asyncio.timeout(100):
            while len(run.store.steps) < 4:
                await asyncio.sleep(0.01)
        assert not run.store.checkpoints and [each.name for each in tmp_path.iterdir()] == ["step-2.partial"]
        synced.set()
        await running
    assert [read_manifest(folder).step for folder in run.store.checkpoints.values()] == [2, 4]


@pytest.mark.parametrize(("deterministic", "beside_it"), [(False, 1), (True, 2)])
async def test_a_checkpoint_has_a_core_only_while_it_is_busy(
    tiny_model, tmp_path, monkeypatch, deterministic, beside_it
):
    threads = {}

    def noting(name, stage):
        def noted(*arguments):
            threads[name] = device._thread.submit(torch.get_num_threads).result(60)
            return stage(*arguments)

        return noted

    for name in ("write", "write_checksums", "_sync"):
        monkeypatch.setattr(checkpoints, name, noting(name, getattr(checkpoints, name)))
    try:
        monkeypatch.setattr(device, "_ALL_CORES", 2)
        device.share_cores(1)
        await train(tiny_model, tmp_path, steps=1, max_staleness=0, deterministic=deterministic)
    finally:
        monkeypatch.undo()
        device.share_cores(1)
    assert threads == {"write": beside_it, "write_checksums": beside_it, "_sync": 2}


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs /dev/full")
async def test_a_full_disk_is_named_and_leaves_nothing_half_written(tiny_model, tmp_path):
    (tmp_path / "step-2.partial").mkdir()
    (tmp_path / "step-2.partial" / OPTIMIZER_FILE).symlink_to("/dev/full")
    with pytest.raises(ExceptionGroup) as caught:
        await train(tiny_model, tmp_path, checkpoints={"every": 1})
    assert caught.group_contains(CoppiceError, match="could not be written.*No space left on device")
    assert [each.name for each in tmp_path.iterdir()] == ["step-1"]


async def test_a_failure_to_sync_ends_the_run_before_its_next_checkpoint(tiny_model, tmp_path, monkeypatch):
    def fail(_):
        raise OSError("Input/output error")

    monkeypatch.setattr(checkpoints, "_sync", fail)
    store = MemoryStore()
    with pytest.raises(ExceptionGroup) as caught:
        await train(tiny_model, tmp_path, store=store, steps=100, checkpoints={"every": 1})
    assert caught.group_contains(CoppiceError, match="could not be written.*Input/output error")
    assert not store.checkpoints and len(store.steps) <= 2


async def test_a_run_that_failed_for_want_of_scores_gets_a_fresh_chance(tiny_model, tmp_path):
    store = MemoryStore()
    with pytest.raises(CoppiceError, match="No rollout could be scored"):
        await train(tiny_model, tmp_path, environment("def reward(): return 1 / 0"), store=store, steps=4)
    assert (await train(tiny_model, tmp_path, steps=4, **resumed_from(store.checkpoints[3]))).version == 4
