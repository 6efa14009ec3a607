"""A supervised run on a dataset of its own, against the real store."""

import asyncio
from contextlib import nullcontext

import pytest

from rollouts.providers.reasoning_gym import ReasoningGymConfig
from rollouts.providers.single_turn import SingleTurn
from rollouts.types import Call, Group, Rollout
from tests.webapp.execution.driver import fates
from trainer.jobs.assembly import opened_environments
from trainer.store.base import StepRecord
from webapp.environments.models import Revision
from webapp.execution.kinds.run import _mention_held_out_rows
from webapp.execution.postgres import admission
from webapp.execution.sources import sources_of
from webapp.runs.mixing import MixEntry
from webapp.runs.services import launch_training

SAID = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "!"}]


@pytest.fixture
def sft(tiny_run, stored):
    rows = [{"prompt": word, "messages": SAID} for word in ("red", "green")]
    return {"name": "sft", "dataset": stored(rows, "shown").pk}


def test_a_fork_passes_over_only_rows_that_it_shares_with_its_parent(drive, sft):
    driver = drive(loss=sft)
    checkpoint, run = driver.do("step save"), driver.run

    def first_draw(**config):
        mix, config = [MixEntry(run.first.revision.environment)], {"model": str(checkpoint.path), **config}
        fork = launch_training(name="fork", mix=mix, config=config, user=run.created_by)
        return admission.admit(fork, 1, 0)[0].draw

    assert (first_draw(), first_draw(loss=sft)) == (0, 2)


def test_it_says_how_many_held_out_tasks_it_demonstrates(drive, sft, stored):
    driver = drive(loss=sft)
    for word, count in (("blue", 0), ("Green", 1)):
        Revision.objects.update(eval_dataset=stored([{"prompt": word}], word))
        _mention_held_out_rows(driver.run, driver.lease)
        assert sum("held-out tasks, in 1 of its 2 rows" in each for each in driver.run.notices) == count


def test_it_is_evaluated_on_a_providers_own_held_out_tasks(drive, sft, monkeypatch):
    class Generator(SingleTurn):
        async def tasks(self, *, held_out):
            return [{"question": f"held out: {held_out}"}]

    async def opened(sources):
        async with opened_environments(sources, driver.store):
            pass

    driver = drive(loss=sft)
    spec = {"provider": {"kind": "reasoning_gym", "generator": "sums"}, "rewards": []}
    Revision.objects.update(spec=spec, dataset=None)
    monkeypatch.setattr(ReasoningGymConfig, "open", lambda *_: nullcontext(Generator()))
    asyncio.run(opened(sources_of(driver.run, [{}])))
    played = driver.run.first
    assert played.dataset_id == sft["dataset"]
    assert [each.data for each in played.held_out.tasks.all()] == [{"question": "held out: True"}]


def test_a_row_that_is_too_long_is_left_out_and_not_unscored(drive, sft):
    driver = drive(loss=sft)
    rollout = Rollout([Call([1], [2], [0.0], [0], trained=False)])
    group = Group(0, [rollout], driver.open[0][0].group)
    asyncio.run(driver.store.finish(group))
    asyncio.run(driver.store.record_step(StepRecord(1, [group], set(), [], {})))
    assert fates(driver.run)["left_out"] == 1
