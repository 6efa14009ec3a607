"""`revisit_flat_every` against the real stores, with a collector and a learner that need no model."""

import asyncio
import itertools
from types import SimpleNamespace

import pytest

from rollouts.collection.mixture import Mixture
from rollouts.collection.revisits import Revisits
from rollouts.prompts.tasks import Tasks
from rollouts.types import Group, Rollout
from tests.support.training import environment
from tests.webapp.execution.driver import GROUPS, Driver
from trainer.store.base import StepRecord
from trainer.store.memory import MemoryStore
from webapp.bench.repair import fork_checkpoint
from webapp.curation.pass_rates import passed_over
from webapp.execution.postgres import admission

EVERY, FLAT = 3, {0, 2, 3}
TASKS = Tasks("five", [{"word": "red"}] * 5, environment())


def revisits(*weights):
    members = [SimpleNamespace(tasks=TASKS, weight=weight) for weight in weights or [1]]
    return Revisits(EVERY, Mixture(members), seed=0, shuffle=True)


def task_at(draw):
    return TASKS.index_of(draw, seed=0, shuffle=True)


def record(step, groups):
    return StepRecord(step, groups, {group.id for group in groups if group.task in FLAT}, [], {})


class Resting(Driver):
    def admit(self):
        for ticket in asyncio.run(self.store.admit(self.plan.limit(self.version), self.version, revisits())):
            asyncio.run(self.store.finish(Group(task_at(ticket.draw), [Rollout([])], ticket.group)))

    def step(self):
        groups = asyncio.run(
            self.store.load([each.id for each in asyncio.run(self.store.pending())[:GROUPS]])
        )
        self.version += 1
        asyncio.run(self.store.record_step(record(self.version, groups)))
        self.admit()

    def draws(self):
        return list(
            self.run.groups.exclude(step=None).order_by("step", "draw").values_list("draw", flat=True)
        )


def epochs_of(task, draws):
    return sorted(draw // len(TASKS) for draw in draws if task_at(draw) == task)


def gaps_of(task, draws):
    return {later - earlier for earlier, later in itertools.pairwise([-1, *epochs_of(task, draws)])}


async def played_in_memory(steps, chooser, environment_of=lambda draw: (0, draw)):
    store, draws = MemoryStore(), []
    for version in range(steps):
        tickets = await store.admit((version + 1) * GROUPS, version, chooser)
        places = [environment_of(ticket.draw) for ticket in tickets]
        groups = [
            Group(task_at(own), [], each.group, at) for each, (at, own) in zip(tickets, places, strict=True)
        ]
        for group in groups:
            await store.finish(group)
        flat = {group.id for group in groups if group.task in FLAT and not group.environment}
        await store.record_step(StepRecord(version + 1, groups, flat, [], {}))
        draws += [ticket.draw for ticket in tickets]
    return draws


@pytest.fixture
def rest(drive, tiny_run):
    return lambda **config: Resting(tiny_run, revisit_flat_every=EVERY, **config)


def test_a_deterministic_run_plays_the_same_tasks_however_it_is_interrupted(rest):
    expected = asyncio.run(played_in_memory(9, revisits()))
    driver = rest(deterministic=True)
    driver.do("step step step save step step step crash step save crash step step step step step")
    assert driver.draws() == expected
    assert all(epochs_of(task, expected)[:2] == [0, EVERY] for task in FLAT) and gaps_of(1, expected) == {1}
    admitted = set(driver.run.groups.values_list("draw", flat=True))
    assert passed_over(driver.run) == len(set(range(max(admitted))) - admitted) > 0


@pytest.mark.full
def test_no_task_starves_in_an_asynchronous_run_that_keeps_crashing(rest):
    driver = rest(max_staleness=1)
    driver.do("step step save step step crash step step step save step crash" + 7 * " step")
    draws = driver.draws()
    assert len(set(draws)) == len(draws) and passed_over(driver.run)
    for task in range(len(TASKS)):
        assert max(gaps_of(task, draws)) == (EVERY if task in FLAT else 1)
        assert max(draws) // len(TASKS) - epochs_of(task, draws)[-1] <= EVERY


def test_a_fork_goes_on_in_the_order_and_tries_every_task_anew(rest):
    driver = rest(max_staleness=0)
    fork = fork_checkpoint(driver.do("step step step step save"), user=driver.run.created_by)
    first = max(driver.draws()) + 1
    assert [ticket.draw for ticket in admission.admit(fork, 5, 0, revisits())] == [*range(first, first + 5)]
    assert passed_over(fork) == 0


def test_a_task_rests_only_in_its_own_environment():
    mixture = Mixture([SimpleNamespace(weight=1)] * 2)
    places = [mixture.pick(draw) for draw in asyncio.run(played_in_memory(30, revisits(1, 1), mixture.pick))]
    first, second = ([own for at, own in places if at == position] for position in (0, 1))
    assert gaps_of(0, first) == {1, EVERY} and second == [*range(len(second))]
