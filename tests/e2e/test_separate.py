"""A learner and collectors as Celery tasks, on several real workers."""

from collections import Counter

import pytest

from tests.support.instance import VOWELS, Instance, arguments_of
from tests.support.models import save_tiny_model
from tests.support.waiting import wait_until

SLOW = f"import time\n{VOWELS.rstrip()} + (time.sleep(0.05) or 0)"


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    """Its own worker has one slot, which the learner takes."""
    with Instance(
        tmp_path_factory.mktemp("cluster") / "home", COPPICE_SLOTS="1", OMP_NUM_THREADS="1"
    ) as running:
        yield running


def parts(cluster, run, **wanted):
    return [part for part in cluster.results(f"runs/{run}/parts/") if wanted.items() <= part.items()]


def caught_at_work(cluster, collector):
    """Leaves the collector frozen if it holds two open groups, since one may be on its way into the database."""
    collector.suspend()
    held = "SELECT id FROM trajectories_group WHERE status = 'open' AND collector_id = %s"
    if len(cluster.query(held, int(arguments_of(collector)[-2]))) > 1:
        return True
    collector.resume()
    return False


@pytest.mark.full
def test_a_run_finishes_although_a_collector_is_killed(cluster, tiny_model):
    environment = cluster.create_environment(rewards=[{"kind": "python", "code": SLOW}])
    settings = {"placement": "separate", "collectors": 2, "steps": 80, "groups_per_step": 4, "shuffle": False}
    with cluster.worker("one", "rollouts"), cluster.worker("two", "rollouts") as two:
        run = cluster.launch(environment, tiny_model, **settings, eval={"every": 40})

        def steps():
            return cluster.results(f"runs/{run}/metrics/", page_size=1000)

        wait_until(lambda: sum(step["collectors"] == 2 for step in steps()) > 1, 150, steps)
        [victim] = [each for each in two.children(recursive=True) if "runs.part" in arguments_of(each)]
        wait_until(lambda: caught_at_work(cluster, victim), 60, "the collector plays no group")
        victim.kill()
        record = cluster.wait_for(run, "succeeded", seconds=200)
        wait_until(lambda: not parts(cluster, run, status="running"), 30, "collectors outlive their run")
    assert "died on two" in record["notices"][0] and len(parts(cluster, run, status="failed")) == 1
    assert max(step["staleness_max"] for step in steps()) <= 1
    assert [each["step"] for each in cluster.results(f"runs/{run}/evals/")] == [0, 40, 80]
    groups = cluster.query("SELECT draw, status FROM trajectories_group WHERE run_id = %s AND draw >= 0", run)
    counts = Counter(status for _, status in groups)
    assert counts["trained"] + counts["flat"] == 320 and set(counts) <= {"trained", "flat", "lost"}
    assert counts["lost"] == sum(step["groups_lost"] for step in steps()) > 0
    assert sorted(draw for draw, status in groups if status != "lost") == list(range(320))
    assert len(parts(cluster, run, worker="two")) == 2
    assert not list((cluster.home / "runs" / str(run) / "weights").iterdir())


@pytest.mark.full
def test_a_run_goes_on_when_a_worker_leaves_and_another_joins(cluster, tiny_model):
    environment = cluster.create_environment(rewards=[{"kind": "python", "code": SLOW}])
    settings = {
        "placement": "separate",
        "steps": 60,
        "max_staleness": 0,
        "lora": {},
        "optimizer": {"learning_rate": 0.001},
    }
    with cluster.worker("leaving", "rollouts"):
        run = cluster.launch(environment, tiny_model, **settings)
        cluster.wait_for(run, step=2)
    wait_until(
        lambda: "no collector" in cluster.get(f"runs/{run}/")["phase"], 30, "it does not say why it waits"
    )
    with cluster.worker("joining", "rollouts"):
        record = cluster.wait_for(run, "succeeded")
    assert [part["worker"] for part in parts(cluster, run)] == ["leaving", "joining"] and not record[
        "notices"
    ]
    assert max(step["logprob_gap"] or 0 for step in cluster.results(f"runs/{run}/metrics/")) < 1e-4
    assert [each["step"] for each in cluster.results(f"runs/{run}/evals/")] == list(range(0, 61, 10))


@pytest.mark.full
def test_what_a_collector_raises_fails_the_run(cluster, tiny_model, tmp_path):
    code = (
        "import os\nassert not os.path.exists({0!r}), 'the key has gone'\nopen({0!r}, 'w').close()\n" + VOWELS
    )
    environment = cluster.create_environment(
        rewards=[{"kind": "python", "code": code.format(str(tmp_path / "x"))}]
    )
    with cluster.worker("one", "rollouts"):
        record = cluster.wait_for(cluster.launch(environment, tiny_model, placement="separate"), "failed")
    assert record["error"].startswith("Collector 1 on one") and "the key has gone" in record["error"]


@pytest.mark.full
def test_a_sharded_learner_on_two_workers_saves_when_one_shuts_down_and_goes_on(cluster, tmp_path):
    settings = {"placement": "separate", "learner": {"nodes": 2, "strategy": "fsdp"}, "max_staleness": 0}
    model = save_tiny_model(tmp_path)
    with cluster.worker("one", "rollouts"):
        with cluster.worker("node", "train"):
            run = cluster.launch(cluster.create_environment(), model, steps=100_000, **settings)
            cluster.wait_for(run, step=3, seconds=150)
        paused_at = cluster.wait_for(run, "queued")["step"]
        with cluster.worker("node", "train"):
            cluster.wait_for(run, step=paused_at + 2, seconds=150)
            cluster.post(f"runs/{run}/stop/")
            cluster.wait_for(run, "stopped")
    assert max(step["logprob_gap"] or 0 for step in cluster.results(f"runs/{run}/metrics/")) < 1e-4


@pytest.mark.full
def test_a_worker_names_what_is_wrong_with_how_it_was_started(cluster, tmp_path):
    assert "running already" in cluster.command("worker").stderr
    assert "not 'gpu'" in cluster.command("worker", "--queues", "train,gpu").stderr
    elsewhere = Instance(tmp_path / "home")
    assert "No instance has run" in elsewhere.command("worker").stderr
    elsewhere.env |= {"DATABASE_URL": cluster.services.database_url, "REDIS_URL": cluster.services.redis_url}
    assert "is not the folder" in " ".join(elsewhere.command("worker").stderr.split())
