import json
import os
import threading
import time
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from rollouts.runtime.progress import awaiting, progress
from webapp.execution import heartbeat, supervisor, watchdog
from webapp.execution.watchdog import Watchdog
from webapp.insights import logs
from webapp.insights.answers import moving
from webapp.jobs.lease import Lease
from webapp.runs.models import Part, Run

MINUTE = 60
ROLLOUTS = {"a rollout of task 3"}
STUCK_JOB = """
import asyncio, os, pathlib, signal, sys, threading, types

def hold_the_lock():
    sum(range(10**12))

async def score_slowly():
    from rollouts.runtime.progress import awaiting

    with awaiting("the reward 'judge'"):
        await asyncio.sleep(2.5)  # Until it has been reported.
        pathlib.Path(__file__).with_name("stuck").touch()
        {hang}

def perform(lease, secrets):
    lease.update(phase="Training")
    for _ in range(30):  # The main thread's stack comes after theirs.
        threading.Thread(target=threading.Event().wait, daemon=True).start()
    asyncio.run(score_slowly())

sys.modules["webapp.execution.kinds.run"] = types.SimpleNamespace(perform=perform)
"""


def stall(run, hang, patch_jobs, tmp_path, monkeypatch):
    """Supervises a real process, with a patience that runs out only once that is stuck."""
    check = Watchdog.check

    def impatient(self, leader):
        self.patience = 1 if (tmp_path / "stuck").exists() else self.patience
        return check(self, leader)

    monkeypatch.setattr(Watchdog, "check", impatient)
    patch_jobs(STUCK_JOB.format(hang=hang))
    supervisor.supervise(Run, run.pk)
    run.refresh_from_db()
    return logs.read({log.name: log for log in logs.logs_of(run)}["attempt-1-stacks"]).text


def test_a_stalled_run_says_what_it_awaits_stores_its_stacks_and_restarts(
    tiny_run, patch_jobs, tmp_path, monkeypatch
):
    stacks = stall(tiny_run, "await asyncio.Event().wait()", patch_jobs, tmp_path, monkeypatch)
    assert tiny_run.status == "queued"
    assert any("'Training', and it awaits the reward 'judge'." in notice for notice in tiny_run.notices)
    threads, tasks = stacks.split("== Asyncio tasks ==")
    assert "in perform" in threads and "in score_slowly" in tasks


@pytest.mark.full
@pytest.mark.parametrize(
    ("hang", "shown"),
    [("hold_the_lock()", "in hold_the_lock"), ("os.kill(os.getpid(), signal.SIGSTOP)", ": stopped")],
    ids=["interpreter's lock", "frozen"],
)
def test_a_process_that_cannot_answer_fails_once_its_restarts_are_spent(
    tiny_run, hang, shown, patch_jobs, tmp_path, monkeypatch
):
    Run.objects.update(config=tiny_run.config | {"max_restarts": 0})
    monkeypatch.setattr(watchdog, "ANSWER_SECONDS", 4)
    assert shown in stall(tiny_run, hang, patch_jobs, tmp_path, monkeypatch)
    assert tiny_run.status == "failed" and "it awaits the reward 'judge'" in tiny_run.error


class Watched:
    """A watchdog with a clock and a job that the test plays."""

    def __init__(self, job):
        job.folder.mkdir(parents=True, exist_ok=True)
        self.job, self.dog, self.counts = job, Watchdog(job, str), {"moves": 0, "polls": 0}

    def report(self, *rising, awaited=()):
        for name in rising:
            self.counts[name] += 1
        with ExitStack() as stack:
            for what in awaited:
                stack.enter_context(awaiting(what, waits_for_others=what in ROLLOUTS))
            line = json.dumps({**self.counts, "awaited": progress.counts()})
        os.write(self.dog.descriptors[0], f"{line}\n".encode())
        self.dog._listen()
        return self.dog._stall()


@pytest.fixture
def minutes(monkeypatch, settings, tmp_path):
    """Iterating over `minutes(n)` lets n minutes pass for watchdogs."""
    settings.COPPICE_HOME, now = tmp_path, [0.0]
    monkeypatch.setattr(watchdog, "time", SimpleNamespace(monotonic=lambda: now[0]))

    def passing(count):
        for _ in range(count):
            now[0] += MINUTE
            yield

    return passing


@pytest.fixture
def watched(tiny_run, minutes):
    """Watches a job of the run, which is running and may stand still for ten minutes."""
    Lease.take(Run, tiny_run.pk)
    Run.objects.update(config=tiny_run.config | {"stall_minutes": 10})
    tiny_run.refresh_from_db()
    made = []
    yield lambda job: made.append(Watched(job)) or made[-1]
    for each in made:
        each.dog.close()


def test_slow_work_is_no_stall_while_it_moves(tiny_run, watched, minutes):
    learner = watched(tiny_run)
    for _ in range(3):
        assert not any(learner.report(awaited=["a reply"]) for _ in minutes(9))
        learner.report("moves")
    for megabytes in range(3):
        assert not any(learner.report() for _ in minutes(9))
        Run.objects.update(phase=f"Downloading: {megabytes} MB")
        learner.report()
    assert [learner.report("polls") for _ in minutes(11)][-1].startswith("Nothing moved for 10 min.")


def test_the_page_says_what_a_quiet_run_awaits_until_it_moves(tiny_run, watched, minutes):
    learner = watched(tiny_run)
    assert not any(learner.report(awaited=["a rollout of task 3", "the tool 'search'"]) for _ in minutes(3))
    answer = moving(tiny_run, [])
    assert answer.tone == "warning" and "awaits the tool 'search', a rollout of task 3." in answer.text
    learner.report("moves")
    assert moving(tiny_run, []).tone != "warning"


def test_a_learner_and_its_collector_may_wait_for_each_other_but_not_both(tiny_run, watched, minutes):
    tiny_run.config |= {"placement": "separate"}
    learner = watched(tiny_run)
    assert not any(learner.report("polls") for _ in minutes(50)), "It has no collector yet."
    part = Part.objects.create(run=tiny_run, run_attempt=1, role="collector", number=1, status="running")
    collector = watched(part)
    for _ in minutes(50):
        time.sleep(0.012)  # Files' times are coarse.
        assert not collector.report("moves", awaited=["a reply"]) and not learner.report("polls")
    assert not any(learner.report("moves") or collector.report("polls") for _ in minutes(50))

    stuck = [(collector.report("polls", awaited=["a reply"]), learner.report("polls")) for _ in minutes(11)]
    assert "it awaits a reply" in stuck[-1][0] and not stuck[-1][1]
    assert [learner.report("polls") for _ in minutes(11)][-1]


def test_null_switches_it_off(tiny_run, watched, minutes):
    tiny_run.config["stall_minutes"] = None
    learner = watched(tiny_run)
    assert not any(learner.report() for _ in minutes(100))


@pytest.mark.parametrize(
    ("thread", "gpus", "counts"), [("device_0", "", True), ("device_0", "0", False), ("loop", "", False)]
)
def test_one_long_computation_counts_only_on_a_cpu_device(thread, gpus, counts, monkeypatch):
    def compute():
        while time.thread_time() < 0.2:
            sum(range(10_000))
        computed.set()
        measured.wait(60)

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", gpus)
    computed, measured, before = threading.Event(), threading.Event(), heartbeat.Effort.now()
    threading.Thread(target=compute, name=thread).start()
    assert computed.wait(60)
    seconds = heartbeat.Effort.now().device_seconds
    measured.set()
    assert heartbeat.Effort(before.modules, before.disk_bytes, seconds).exceeds(before) == counts
