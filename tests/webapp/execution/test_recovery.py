"""Restarts, and what a new attempt makes of the records of the last."""

import asyncio
import errno
import json
import shutil
from pathlib import Path

import pytest
from django.db import DEFAULT_DB_ALIAS, OperationalError, connection, connections
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from rollouts import CoppiceError
from rollouts.modeling.files import MOVED_VARIABLE, local_folder
from rollouts.types import Group, Rollout
from tests.webapp.execution.driver import GROUPS, fates, is_locked
from trainer.store import integrity
from trainer.store.base import EvalRecord
from trainer.store.manifest import FILE, OPTIMIZER_FILE, Consumed
from webapp.bench.models import Fork
from webapp.execution.moved_home import follow_moves
from webapp.execution.postgres import rollback, store
from webapp.execution.postgres.remote import CollectorStore, PostgresCollectorLink
from webapp.execution.recovery import restart_or_fail, wind_down
from webapp.jobs.database_thread import patiently
from webapp.jobs.lease import Lease, LeaseLost
from webapp.jobs.transactions import CommitUnknown
from webapp.runs.code import checkpoint_at
from webapp.runs.models import Step
from webapp.runs.services import (
    pause_run,
    resume_run,
    stop_run,
)


@settings(max_examples=15, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(
    st.integers(0, 3),
    st.lists(
        st.sampled_from(["step", "step", "step", "save", "crash"]) | st.integers(0, 7),
        min_size=12,
        max_size=25,
    ),
)
def test_no_task_is_skipped_or_trained_twice_and_none_by_undone_weights(drive, staleness, moves):
    driver = drive(max_staleness=staleness, max_restarts=100)
    for move in moves:
        if isinstance(move, int):
            if driver.open:
                driver.finish(move)
        elif move != "save" or (driver.version and not driver.run.checkpoints.filter(step=driver.version)):
            driver.do(move)
    run = driver.run
    trained = sorted(run.groups.exclude(step=None).values_list("draw", flat=True))
    waiting = list(run.groups.filter(status__in=["open", "finished"]).values_list("draw", flat=True))
    assert len(trained) == GROUPS * run.step
    assert sorted(trained + waiting) == list(range(driver.plan.limit(run.step)))
    below = max(trained, default=-1) + 1
    assert asyncio.run(driver.store.consumed()) == Consumed(below, sorted(set(range(below)) - set(trained)))
    assert fates(run).get("trained", 0) + fates(run).get("stale", 0) == 2 * len(trained)


def test_steps_after_the_checkpoint_are_shown_once_and_valid_groups_are_used_again(drive, client):
    driver = drive(max_staleness=1)
    checkpoint = driver.do("step step evaluate save")
    driver.do("finish finish finish step step evaluate step")
    first = dict(driver.run.groups.exclude(draw=None).values_list("draw", "id"))
    driver.do("crash step step evaluate")
    run = driver.run
    again = dict(run.groups.exclude(step=None).values_list("draw", "id"))
    assert [draw for draw in range(8) if first[draw] != again[draw]] == [7]
    assert fates(run) == {
        "trained": 4,
        "stale": 12,
        "pending": 8,
        "dropped": 8,
        "superseded": 6,
        "evaluated": 2,
    }
    assert run.notices[-1] == "Attempt 2 resumed from the checkpoint of step 2. Steps 3 to 5 are superseded."
    assert Step._base_manager.filter(run=run, superseded=True).count() == 3

    client.force_login(run.created_by)

    def listed(path):
        return client.get(f"/api/v1/runs/{run.pk}/{path}").json()["results"]

    assert [each["step"] for each in listed("metrics/")] == [1, 2, 3, 4]
    assert [each["step"] for each in listed("evals/")] == [2, 4]
    assert [len(listed(f"rollouts/?{query}")) for query in ("step=4", "step=5", "eval_step=4")] == [4, 0, 1]
    events = [event.message() for event in run.events.order_by("seq")]
    assert [each["seq"] for each in events] == list(range(1, run.last_seq + 1))
    for kind, steps in {"step": [1, 2, 3, 4], "sample": [1, 2, 3, 4], "eval": [2, 4]}.items():
        assert [each["step"] for each in events if each["type"] == kind] == steps
    [resumed] = (each for each in events if each["type"] == "resumed")
    assert (resumed["checkpoint"], resumed["superseded_steps"]) == (checkpoint.pk, 3)
    assert "resumed from the checkpoint of step 2" in client.get(f"/runs/{run.pk}/").text


@pytest.mark.parametrize("suffix", [".partial", ""], ids=["half-written", "unpublished"])
def test_a_checkpoint_that_was_cut_short_is_passed_over_and_removed(drive, suffix):
    driver = drive()
    checkpoint = driver.do("step save")
    driver.step()
    driver.write(suffix)
    driver.crash()
    assert driver.run.step == 1 and "checkpoint of step 1. Step 2 is superseded" in driver.run.notices[-1]
    assert list(driver.run.checkpoints_folder.iterdir()) == [checkpoint.path]


def test_a_checkpoint_of_a_newer_format_is_refused_before_anything_is_undone(drive):
    driver = drive()
    (driver.do("step save").path / FILE).write_text(json.dumps({"format": 2}))
    with pytest.raises(CoppiceError, match="has format 2, and this Coppice reads up to 1"):
        driver.do("step crash")
    assert driver.run.step == driver.run.steps.count() == 2


DAMAGE = {
    "its folder is gone": shutil.rmtree,
    "optimizer.pt does not match": lambda folder: (folder / OPTIMIZER_FILE).write_bytes(bytes(999)),
    "coppice.json is missing": lambda folder: (folder / FILE).unlink(),
}


@pytest.mark.parametrize("cause", DAMAGE)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(drive, tiny_run, cause):
    driver = drive(keep_rollouts=1)
    first, damaged = driver.do("step save"), driver.do("step step step save")
    Fork.objects.create(run=tiny_run, checkpoint=damaged)
    DAMAGE[cause](damaged.path)
    driver.crash()
    assert (driver.run.step, list(driver.run.checkpoints.all())) == (1, [first])
    assert f"step 4 cannot be resumed: {cause}" in driver.run.notices[-2]
    assert damaged.path.exists() == (cause != "its folder is gone")
    assert driver.do("step step step save") != damaged
    assert [each.step for each in driver.run.steps.order_by("step")] == [1, 2, 3, 4]
    assert sum(map(fates(driver.run).get, ("trained", "stale"))) == 4 * GROUPS * 2


def test_nothing_is_undone_if_no_checkpoint_can_be_resumed(drive):
    driver = drive()
    driver.do("step save step save step")
    shutil.rmtree(driver.run.checkpoints_folder)
    with pytest.raises(CoppiceError, match=r"step 2 cannot be resumed: its folder is gone\. .*step 1 cannot"):
        driver.crash()
    assert (driver.run.step, driver.run.checkpoints.count()) == (3, 2)


@pytest.mark.parametrize(
    ("config", "first"), [({}, 2 * GROUPS), ({"seed": 1}, 0)], ids=["same", "other-seed"]
)
def test_a_fork_with_its_parents_order_goes_on_with_the_tasks_not_yet_seen(drive, config, first):
    parent = drive(max_staleness=0)
    checkpoint = parent.do("step step save")
    parent.step()
    fork = drive(model=str(checkpoint.path), max_staleness=0, **config)
    fork.crash()
    assert [ticket.draw for ticket, _ in fork.open] == list(range(first, first + GROUPS))


def test_a_fork_finds_its_checkpoint_after_the_home_has_moved(drive, request, tmp_path_factory, monkeypatch):
    django = request.getfixturevalue("settings")  # The name is hypothesis's here.
    checkpoint = drive().do("step save")
    fork = drive(model=(former := str(checkpoint.path)))
    django.COPPICE_HOME = shutil.move(django.COPPICE_HOME, tmp_path_factory.mktemp("moved") / "home")
    monkeypatch.setenv(MOVED_VARIABLE, "{}")
    assert local_folder(former) is None
    follow_moves()
    assert local_folder(fork.config.model) == checkpoint.path != Path(former)
    assert checkpoint_at(former, fork.run.project_id) == checkpoint


def test_a_teacher_is_found_after_a_move_that_no_fork_shows(drive, request, tmp_path_factory, monkeypatch):
    django = request.getfixturevalue("settings")
    checkpoint = drive().do("step save")
    former, elsewhere = (
        str(checkpoint.path),
        str(checkpoint.path).replace(str(django.COPPICE_HOME), "/another"),
    )
    monkeypatch.setenv(MOVED_VARIABLE, "{}")
    follow_moves()
    django.COPPICE_HOME = shutil.move(django.COPPICE_HOME, tmp_path_factory.mktemp("moved") / "home")
    follow_moves()
    assert local_folder(former) == checkpoint.path != Path(former)
    assert local_folder(elsewhere) is None


def test_a_checkpoint_on_a_bad_part_of_the_disk_gives_way_too(drive, monkeypatch):
    driver = drive()
    first, damaged = driver.do("step save"), driver.do("step save")

    def checksum(file, whole=integrity.checksum):
        if file.parent == damaged.path:
            raise OSError(errno.EIO, "Input/output error")
        return whole(file)

    monkeypatch.setattr(integrity, "checksum", checksum)
    driver.crash()
    assert list(driver.run.checkpoints.all()) == [first]


def test_an_attempt_that_was_given_up_publishes_no_checkpoint(drive):
    driver = drive()
    driver.step()
    late, folder = driver.store, driver.write()
    driver.crash()
    with pytest.raises(LeaseLost):
        asyncio.run(late.record_checkpoint(1, folder))
    assert not driver.run.checkpoints.exists()


def test_restarts_are_bounded_and_a_checkpoint_or_a_person_resets_their_count(drive):
    driver = drive(max_restarts=2)
    driver.do("crash crash step save crash step crash step die")
    run = driver.run
    assert (run.status, run.attempt, run.step) == ("failed", 5, 2)
    assert run.error == (
        "It was killed. It had been restarted 2 times without reaching a new checkpoint.\n\nIts log."
    )
    resume_run(run)
    driver.do("begin crash")
    run = driver.run
    assert (run.status, run.error, run.ended_at, run.step) == ("running", "", None, 1)


@pytest.mark.parametrize(
    "end", [wind_down, lambda job: restart_or_fail(job, "Killed.")], ids=["calm", "killed"]
)
@pytest.mark.parametrize(
    ("ask", "status"),
    [(pause_run, "paused"), (stop_run, "stopped"), (str, "queued")],
    ids=["pause", "stop", "none"],
)
def test_what_a_user_asks_for_takes_the_place_of_a_restart(drive, end, ask, status):
    driver = drive()
    with driver.lease.writing() as job:
        job.ask_to_restart("A node died.")
    ask(driver.run)
    with driver.lease.writing() as job:
        end(job)
    assert (driver.run.status, driver.run.error) == (status, "")


def test_a_shutdown_costs_no_restart_and_a_stop_leaves_nothing_pending(drive):
    driver = drive(max_restarts=0)
    driver.finish()
    with driver.lease.writing() as job:
        wind_down(job)
    assert driver.run.status == "queued" and fates(driver.run) == {"pending": 2, "dropped": 6}
    assert fates(stop_run(driver.run)) == {"dropped": 8}


def test_an_evaluation_is_inserted_while_the_lease_is_free_and_only_counts_if_it_is_held(drive, monkeypatch):
    driver, locked, save = drive(), [], store.save_rollouts
    monkeypatch.setattr(store, "GROUPS_PER_SAVE", 2)
    monkeypatch.setattr(
        store, "save_rollouts", lambda rows: (save(rows), locked.append(is_locked(driver.id)))
    )
    groups = [Group(task, [Rollout([], reward=1.0)]) for task in range(3)]
    asyncio.run(driver.store.record_evaluation(EvalRecord(0, groups, 3, 1.0, None)))
    assert locked == [False, False]
    driver.die()
    with pytest.raises(LeaseLost):
        asyncio.run(driver.store.record_evaluation(EvalRecord(1, groups, 3, 1.0, None)))
    assert (driver.run.evaluations.count(), driver.run.rollouts.count()) == (1, 3)


def test_a_collector_stores_an_evaluation_while_its_learner_holds_the_lease(drive):
    driver = drive()
    part = driver.run.parts.create(run_attempt=1, role="collector", number=1)
    collector, learner = (
        CollectorStore(Lease.take(type(part), part.pk), driver.lease),
        PostgresCollectorLink(driver.lease),
    )
    asyncio.run(learner.request_evaluation())
    driver.store = collector
    driver.evaluate()
    assert not asyncio.run(learner.awaits_evaluation())
    driver.version = 1
    with pytest.raises(LeaseLost):
        driver.do("die evaluate")
    assert fates(driver.run)["evaluated"] == driver.run.evaluations.count() == 1


def test_a_rollback_frees_the_lease_between_batches_and_the_next_attempt_finishes_it(drive, monkeypatch):
    driver, batches = drive(), rollback._batches
    driver.do("step save step evaluate step")
    marked = driver.run.rollouts.exclude(advantage=None)

    def cut_short(rows):
        yield next(batches(rows))
        assert not is_locked(driver.id)
        raise OperationalError

    monkeypatch.setattr(rollback, "ROWS_PER_BATCH", 3)
    with monkeypatch.context() as patch, pytest.raises(OperationalError):
        patch.setattr(rollback, "_batches", cut_short)
        driver.crash()
    assert marked.count() == 12 - 3
    driver.crash()
    assert list(marked.values_list("group__step", flat=True)) == [1] * 4
    assert "evaluated" not in fates(driver.run)


def test_a_failed_run_keeps_its_finished_groups_for_when_it_is_resumed(drive):
    driver = drive(max_restarts=0)
    driver.do("finish die")
    assert driver.run.status == "failed" and fates(driver.run) == {"pending": 2, "dropped": 6}
    kept = driver.run.groups.get(status="finished")
    resume_run(driver.run)
    driver.do("begin step")
    assert driver.run.groups.get(pk=kept.pk).step == 1 and fates(driver.run)["trained"] == 4


def drop_the_connection():
    with connection.cursor() as cursor:
        cursor.execute("SELECT pg_terminate_backend(pg_backend_pid())")


def test_a_write_that_an_outage_cut_short_is_made_again_unless_it_may_have_been_committed(drive, monkeypatch):
    driver, tries = drive(), []

    @patiently
    def count():
        with driver.lease.writing() as job:
            job.change(priority=job.priority + 1)
            tries.append(None)
            if len(tries) == 1:
                drop_the_connection()
            if len(tries) == 3:
                monkeypatch.setattr(connections[DEFAULT_DB_ALIAS], "_commit", drop_the_connection)

    asyncio.run(count())
    assert (len(tries), driver.run.priority) == (2, 1)
    with pytest.raises(CommitUnknown):
        asyncio.run(count())
    assert len(tries) == 3
