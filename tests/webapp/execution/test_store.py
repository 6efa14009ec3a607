import asyncio

import pytest
from django.db import connection

from rollouts.prompts.tasks import Tasks
from rollouts.traces import link_calls
from rollouts.types import Call, Group, Rollout, Score
from trainer.store.base import StepRecord
from webapp.execution.postgres.store import PostgresStore
from webapp.execution.sources import sources_of
from webapp.jobs.database_thread import database_thread
from webapp.jobs.lease import Lease
from webapp.runs.models import Run
from webapp.trajectories import models
from webapp.workers.release import release

AWKWARD = "a\0b\ud800<script>"


@pytest.fixture
def store(tiny_run):
    yield PostgresStore(Lease.take(Run, tiny_run.pk))
    database_thread.submit(lambda: connection.close()).result()


def call(prompt):
    return Call(prompt, [70_000, 2], [-0.5, -2.25], [3, 4], [[1, 2], [3, 4]], [[-0.5, -1.0], [-2.0, -3.0]])


def played(ticket):
    # The continuation arrives first, and the last call is a trace of its own.
    calls = [call([*range(1000), 70_000, 2, 5]), call(list(range(1000))), call([9])]
    link_calls(calls)
    messages = [{"role": "assistant", "content": AWKWARD, "a": 1}]
    scores = {"judge": Score(0.5, notes={"why": AWKWARD})}
    return Group(1, [Rollout(calls, messages, "text", scores=scores, reward=0.1, retries=2)], ticket.group)


def test_a_group_comes_back_exactly_and_shared_ids_are_stored_once(store):
    group = played(asyncio.run(store.admit(1, version=0))[0])
    asyncio.run(store.finish(group))
    (loaded,) = asyncio.run(store.load([group.id]))
    assert loaded == group and list(loaded.rollouts[0].messages[0]) == ["role", "content", "a"]
    with connection.cursor() as cursor:
        cursor.execute("SELECT octet_length(new_prompt_ids) FROM trajectories_call ORDER BY index")
        assert cursor.fetchall() == [(4,), (4000,), (4,)]


def test_slots_and_draws_are_given_back(store, tiny_run):
    def admit(store, limit):
        return asyncio.run(store.admit(limit, version=0))

    tickets = admit(store, 4)
    assert admit(store, 4) == []
    flat, kept, other = groups = [played(tickets[index]) for index in (0, 1, 3)]
    for group in groups:
        asyncio.run(store.finish(group))
    asyncio.run(store.replace([flat.id]))
    assert [ticket.draw for ticket in admit(store, 4)] == [4]
    kept.rollouts[0].advantage, kept.rollouts[0].calls[2].trained = 1.5, False
    asyncio.run(store.record_step(StepRecord(1, [kept, other], {other.id}, [flat], {})))
    rows = models.Group.objects.order_by("draw")
    assert [row.status for row in rows] == ["replaced", "trained", "open", "flat", "open"]
    assert asyncio.run(store.load([kept.id])) == [kept]

    tiny_run.refresh_from_db()
    release(tiny_run, "queued")
    assert [ticket.draw for ticket in admit(PostgresStore(Lease.take(Run, tiny_run.pk)), 6)] == [2, 4, 5, 6]


def test_discovered_tasks_are_what_a_resumed_run_gets(store, tiny_run):
    tiny_run.environments.update(dataset=None)
    [source] = sources_of(tiny_run, [{}])
    assert source.tasks is None
    rows = [{"prompt": AWKWARD, "seed": 2**60}, {"prompt": "b", "more": [1.5]}]
    asyncio.run(store.record_tasks(0, Tasks("own", rows, source.spec), Tasks("held", rows[1:], source.spec)))
    [resumed] = sources_of(tiny_run, [{}])
    assert (resumed.tasks.rows, resumed.held_out.rows) == (rows, rows[1:])
    assert (tiny_run.first.dataset.columns, tiny_run.first.dataset.discovered) == (
        ["prompt", "seed", "more"],
        True,
    )
