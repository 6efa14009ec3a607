import asyncio
from datetime import timedelta

import pytest
from django.db import connection
from django.utils import timezone

from rollouts.errors import InvalidInput
from rollouts.types import Group, Rollout
from tests.upstream.environments import free_port
from webapp.broker import broker_client
from webapp.execution.postgres.remote import CollectorStore
from webapp.execution.supervisor import gpus_of
from webapp.execution.sweeper import sweep
from webapp.execution.worker_report import announce
from webapp.jobs.database_thread import database_thread
from webapp.jobs.lease import Lease, LeaseLost
from webapp.jobs.needs import QUEUES
from webapp.runs import services
from webapp.runs.mixing import MixEntry
from webapp.runs.models import Part, Run
from webapp.workers.models import Worker
from webapp.workers.release import release

SMI = "0, GPU-aaa, NVIDIA H100, 81559, 1024, 37\n1, GPU-bbb, NVIDIA H100, 81559, [N/A], [N/A]"


@pytest.fixture
def launch(tiny_run):
    services.stop_run(tiny_run)
    mix = [MixEntry(tiny_run.first.revision.environment)]

    def launch(priority=0, **config):
        fields = {"name": "run", "mix": mix, "user": tiny_run.created_by, "priority": priority}
        return services.launch_training(config={"model": "m", "groups_per_step": 2, **config}, **fields)

    yield launch
    database_thread.submit(lambda: connection.close()).result()


@pytest.fixture
def worker(monkeypatch, transactional_db):
    def join(name="a", slots=1, queues=QUEUES):
        monkeypatch.setenv("COPPICE_SLOTS", str(slots))
        announce(name, queues)
        sweep()

    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    return join


def now(job):
    return type(job).objects.get(pk=job.pk)


def begin(job):
    return Lease.take(type(job), job.pk, now(job).worker)


def end(lease, status="succeeded", **fields):
    with lease.writing() as job:
        release(job, status, **fields)


def collectors(run):
    return list(run.parts.filter(status__in=["queued", "running"]).order_by("number"))


def store_of(part, learner):
    store = CollectorStore(lease := begin(part), learner)
    asyncio.run(store.record_version(0))
    return store, lease


def test_runs_wait_by_priority_and_say_where_and_why(launch, worker):
    first = launch()
    assert now(first).phase == "Number 1 in the queue. Waiting for a worker: none is running"
    worker()
    lease, low, high = begin(first), launch(), launch(priority=5)
    assert [now(each).queue_position for each in (first, low, high)] == [None, 2, 1]
    assert now(low).phase == "Number 2 in the queue. Waiting for 1 CPU slot to come free"
    services.set_priority(low, 9)
    end(lease)
    assert (now(low).devices, now(high).worker, now(high).queue_position) == (["a/cpu0"], "", 1)


def test_a_run_that_could_never_be_placed_is_refused_and_one_that_becomes_so_holds_up_nobody(launch, worker):
    early = launch(device="cuda")
    worker()
    with pytest.raises(InvalidInput, match="could ever take this run: it needs 1 GPU on one worker"):
        launch(device="cuda")
    assert now(launch()).worker == "a" and "No worker can take it" in now(early).phase


def test_a_lost_wake_up_is_sent_again_and_a_late_one_starts_nothing(launch, worker):
    worker("a")
    run = launch()
    with broker_client() as broker:
        broker.delete("train.a")
        sweep()
        assert broker.llen("train.a") == 1
    Worker.objects.update(seen_at=timezone.now() - timedelta(minutes=1))
    worker("b")
    assert Lease.take(Run, run.pk, "a") is None and Lease.take(Run, run.pk, "b")


def test_a_job_sees_only_the_gpus_that_it_holds(launch, worker, tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{SMI}'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES")
    worker("a")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "1")
    worker("twin")
    runs = [now(launch(**config)) for config in ({}, {}, {}, {"device": "cpu"})]
    assert [run.devices for run in runs[:3]] == [["GPU-bbb"], ["GPU-aaa"], []]
    assert [gpus_of(runs[at]) for at in (0, 1, 3)] == ["1", "0", ""]


def test_a_learner_and_its_first_collector_are_reserved_together_and_others_join(launch, worker):
    worker("a", slots=2)
    blocker, run = begin(launch()), launch(placement="separate", collectors=3)
    assert (now(run).worker, collectors(run)) == ("", [])
    end(blocker)
    [first] = collectors(run)
    assert begin(first) is None  # Not before its learner.
    learner = begin(run)
    worker("b", slots=4, queues=["rollouts"])
    assert [(part.number, part.worker) for part in collectors(run)] == [(1, "a"), (2, "b"), (3, "b")]
    lease = begin(first)
    end(learner)
    assert lease.renew() == "stopped" and collectors(run) == [first]


def test_pausing_a_placed_run_frees_all_that_it_reserved(launch, worker):
    worker(slots=2)
    run, later = launch(placement="separate"), launch(placement="separate")
    services.pause_run(run)
    assert collectors(run) == [] and now(later).worker == "a"


def test_collectors_share_the_groups_and_a_dead_ones_are_played_again(launch, worker):
    worker(slots=3)
    run = launch(placement="separate", collectors=2)
    learner = begin(run)
    (one, lease), (two, _) = (store_of(part, learner) for part in collectors(run))
    tickets = [asyncio.run(store.admit(4, 0)) for store in (one, one, two)]
    assert [[ticket.draw for ticket in each] for each in tickets] == [[0, 1], [], [2, 3]]
    asyncio.run(one.finish(Group(0, [Rollout([])], tickets[0][0].group)))
    Part.objects.filter(pk=lease.job_id).update(lease_expires_at=timezone.now())
    sweep()
    with pytest.raises(LeaseLost):
        asyncio.run(one.finish(Group(0, [Rollout([])], tickets[0][1].group)))
    assert [ticket.draw for ticket in asyncio.run(two.admit(4, 0))] == [1]
    assert list(run.groups.order_by("id").values_list("status", flat=True)[:2]) == ["finished", "lost"]
    assert "Collector 1 died on a" in now(run).notices[0] and len(collectors(run)) == 2


def test_a_task_that_is_lost_again_and_again_is_passed_over(launch, worker):
    worker(slots=2)
    run, draws = launch(placement="separate"), []
    learner = begin(run)
    for _ in range(4):
        store, lease = store_of(collectors(run)[0], learner)
        draws += [ticket.draw for ticket in asyncio.run(store.admit(1, 0))]
        end(lease, "stopped")
    assert draws == [0, 0, 0, 1] and "passed over" in now(run).notices[0]


def test_a_collector_that_keeps_dying_fails_the_run(launch, worker):
    worker(slots=2)
    run = launch(placement="separate", max_restarts=2)
    learner = begin(run)
    for _ in range(3):
        assert learner.renew() == ""
        end(begin(collectors(run)[0]), "failed", error="Out of memory.")
    assert learner.renew() == "failed" and not collectors(run)
    assert now(run).error == "Collector 1 died 3 times since the last step. Out of memory."


def test_a_learner_without_any_collector_says_so_and_pauses_in_the_end(launch, worker):
    worker("a", queues=["train"])
    worker("b", queues=["rollouts"])
    run = launch(placement="separate")
    learner = begin(run)
    Worker.objects.filter(name="b").update(accepting=False)
    sweep()
    assert now(run).phase.startswith("It has no collector. Waiting for a worker") and learner.renew() == ""
    Run.objects.update(attempt_started_at=timezone.now() - timedelta(hours=2))
    sweep()
    assert learner.renew() == "paused"


def test_the_page_and_the_api_show_who_holds_what(launch, worker, client):
    worker(slots=2)
    run, waiting = launch(placement="separate"), launch()
    client.force_login(run.created_by)
    [shown] = client.get("/api/v1/workers/").json()["results"]
    assert [device["held_by"]["role"] for device in shown["devices"]] == ["Collector 1", "Learner"]
    page = client.get("/workers/").text
    assert "Collector 1" in page and now(waiting).phase in page
    assert "Collector 1" in client.get(f"/runs/{run.pk}/").text
    for priority, code in ((7, 200), (10**9, 400), ("soon", 400)):
        answer = client.post(
            f"/api/v1/runs/{waiting.pk}/priority/", {"priority": priority}, "application/json"
        )
        assert (answer.status_code, now(waiting).priority) == (code, 7)


@pytest.mark.parametrize("has_begun", [False, True])
def test_a_node_that_leaves_before_it_has_joined_sends_the_run_back_to_the_queue(launch, worker, has_begun):
    worker("a")
    worker("b")
    run = launch(learner={"nodes": 2})
    learner, node = begin(run), run.parts.get()
    if has_begun:
        end(begin(node), "stopped")
    else:
        Worker.objects.filter(name=node.worker).update(accepting=False)
        sweep()
    assert learner.renew() == "queued" and "shut down" in now(run).notices[0]


def test_a_worker_that_cannot_hear_the_broker_is_given_nothing(launch, worker, settings):
    settings.REDIS_URL = f"redis://127.0.0.1:{free_port()}"
    worker()
    assert now(launch()).worker == ""
