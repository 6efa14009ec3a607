import select
from contextlib import nullcontext, suppress
from datetime import timedelta

import pytest
from django.db import DatabaseError, connection, transaction
from django.utils import timezone

from tests.support.waiting import wait_until
from webapp.execution import supervisor
from webapp.execution.sweeper import sweep
from webapp.jobs.lease import Lease, LeaseLost
from webapp.runs.models import Run
from webapp.runs.services import pause_run, resume_run, stop_run
from webapp.workers.release import release


def lapse():
    Run.objects.update(lease_expires_at=timezone.now() - timedelta(seconds=1))


def test_a_task_that_is_delivered_twice_runs_once(tiny_run):
    assert Lease.take(Run, tiny_run.pk).attempt == 1
    assert Lease.take(Run, tiny_run.pk) is None


def test_a_run_that_was_stopped_in_the_queue_never_starts(tiny_run):
    stop_run(tiny_run)
    assert Lease.take(Run, tiny_run.pk) is None


def test_an_earlier_attempt_cannot_write(tiny_run):
    first = Lease.take(Run, tiny_run.pk)
    pause_run(tiny_run)
    assert first.renew() == "paused"
    with first.writing() as job:
        release(job, "paused")
    resume_run(tiny_run)
    Lease.take(Run, tiny_run.pk).update(phase="second")
    with pytest.raises(LeaseLost):
        first.update(phase="first")
    assert Run.objects.get().phase == "second"
    seqs = list(tiny_run.events.order_by("seq").values_list("seq", flat=True))
    assert seqs == list(range(1, Run.objects.get().last_seq + 1)) and len(seqs) >= 7


def test_a_lapsed_lease_cannot_be_renewed_and_its_run_is_queued_again(tiny_run):
    lease = Lease.take(Run, tiny_run.pk)
    sweep()
    assert lease.is_held()
    lapse()
    with pytest.raises(LeaseLost):
        lease.renew()
    sweep()
    tiny_run.refresh_from_db()
    assert tiny_run.status == "queued" and "stopped answering" in tiny_run.notices[0]


@pytest.mark.parametrize("outer", [nullcontext, transaction.atomic], ids=["alone", "nested"])
def test_a_writer_that_freezes_loses_its_locks(tiny_run, monkeypatch, outer):
    lease = Lease.take(Run, tiny_run.pk)
    monkeypatch.setattr("webapp.jobs.transactions.ABANDONED_SECONDS", 0.2)
    with pytest.raises(DatabaseError), outer(), lease.writing() as job:
        wait_until(
            lambda: select.select([connection.connection], [], [], 0)[0], 30, "Postgres has not hung up"
        )
        job.change(phase="late")
    connection.close()
    assert Run.objects.get().phase == "Starting"


def test_a_dropped_connection_does_not_lose_how_a_job_ended(tiny_run, monkeypatch):
    def finish_as_the_connection_drops(*_):
        with suppress(DatabaseError), connection.cursor() as cursor:
            cursor.execute("SELECT pg_terminate_backend(pg_backend_pid())")
        return supervisor.Ending(code=0)

    monkeypatch.setattr(supervisor, "_run", finish_as_the_connection_drops)
    supervisor.supervise(Run, tiny_run.pk)
    assert Run.objects.get().status == "succeeded"
