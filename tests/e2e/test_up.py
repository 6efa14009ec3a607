"""Starting and stopping instances. Each test has a home of its own."""

import signal
import time

import httpx
import psutil
import pytest

from tests.support.instance import Instance
from tests.support.waiting import is_alive, wait_until
from webapp.local.interrupts import ECHO_SECONDS


@pytest.fixture
def own(tmp_path):
    instance = Instance(tmp_path / "home", HF_HUB_OFFLINE="1", HF_HOME=str(tmp_path / "no-models"))
    yield instance
    instance.discard()


@pytest.fixture
def on_hangup():
    """Sets what children inherit for SIGHUP, which `nohup make test-full` would otherwise decide."""
    before = signal.getsignal(signal.SIGHUP)
    yield lambda action: signal.signal(signal.SIGHUP, action)
    signal.signal(signal.SIGHUP, before)


def start_training(instance, model):
    run = instance.start().launch(
        instance.create_environment(), model, steps=100_000, eval={"every": None}, checkpoints={"every": None}
    )
    instance.wait_for(run, step=1)
    return run


def wait_until_gone(processes, seconds):
    assert processes
    wait_until(lambda: not any(map(is_alive, processes)), seconds, lambda: list(filter(is_alive, processes)))


def assert_goes_on_without_loss(instance, run):
    [(reached,)] = instance.query("SELECT max(step) FROM runs_step WHERE attempt = 1")
    instance.wait_for(run, step=reached + 1)
    assert instance.query("SELECT min(step) FROM runs_step WHERE attempt = 2") == [(reached + 1,)]


@pytest.mark.full
def test_ctrl_c_saves_runs_and_leaves_no_process_and_they_go_on_at_the_next_start(own, tiny_model):
    run = start_training(own, tiny_model)
    processes = own.processes()
    assert own.stop() == 0, own.output
    wait_until_gone(processes, 0)

    own.token = own.command("token", check=True).stdout.removesuffix("\n")  # While nothing is up.
    assert_goes_on_without_loss(own.start(), run)


def test_a_second_start_on_one_home_is_refused(instance):
    result = instance.command("up", "--port", 0)
    assert result.returncode == 1
    assert f"already running in {instance.home}, at {instance.url}" in result.stderr
    assert httpx.get(f"{instance.url}/healthz", trust_env=False).status_code == 200


@pytest.mark.full
@pytest.mark.parametrize(
    ("stage", "delay", "stop_signal"),
    [
        ("Starting the database", 0.3, signal.SIGINT),
        ("Preparing the database", 0.5, signal.SIGTERM),
        ("Starting the web server", 0.3, signal.SIGHUP),
    ],
)
def test_a_signal_during_the_start_stops_everything(own, on_hangup, stage, delay, stop_signal):
    on_hangup(signal.SIG_DFL)
    own.spawn()
    wait_until(lambda: stage in own.output, 60, lambda: own.output)
    time.sleep(delay)
    processes = own.processes()
    assert own.stop(stop_signal) == 0, own.output
    wait_until_gone(processes, 2)
    assert own.start().results("runs/") == []


@pytest.mark.full
def test_under_nohup_it_outlives_its_terminal(own, on_hangup):
    on_hangup(signal.SIG_IGN)
    own.start().process.send_signal(signal.SIGHUP)
    own.processes("webapp.local.web")[0].kill()  # Only a loop that still runs starts it again.
    wait_until(lambda: "was started again" in own.output, 60, lambda: own.output)
    assert "Stopping" not in own.output
    assert own.results("runs/") == []


@pytest.mark.full
def test_nothing_outlives_a_killed_up(own, tiny_model):
    run = start_training(own, tiny_model)
    processes = own.processes()
    own.stop(signal.SIGKILL)
    wait_until_gone(processes, 30)
    assert_goes_on_without_loss(own.start(), run)


@pytest.mark.full
def test_a_second_ctrl_c_does_not_wait_for_a_checkpoint(own, tiny_model):
    start_training(own, tiny_model)
    processes = own.processes()
    own.processes("webapp.execution.child")[0].suspend()
    own.process.send_signal(signal.SIGINT)
    wait_until(lambda: "Stopping" in own.output, 60, lambda: own.output)
    time.sleep(ECHO_SECONDS)  # Any sooner, it would count as the same signal.
    assert own.process.poll() is None
    assert own.stop() == 0
    wait_until_gone(processes, 2)


@pytest.mark.full
def test_a_second_signal_ends_a_worker_at_once_and_its_run_goes_on(own, tiny_model):
    run = start_training(own, tiny_model)
    [worker], [job] = own.processes("webapp.cli", "worker"), own.job_processes(run)
    job.suspend()
    worker.terminate()
    wait_until(lambda: own.query("SELECT 1 FROM workers_worker WHERE NOT accepting"), 60, lambda: own.output)
    time.sleep(ECHO_SECONDS)
    assert is_alive(worker)
    worker.terminate()
    wait_until_gone([worker, job], 60)
    wait_until(lambda: own.get(f"runs/{run}/")["attempt"] == 2, 120, lambda: own.output)


@pytest.mark.full
def test_a_killed_worker_is_reported_and_its_successor_ends_the_job_that_it_left_frozen(own, tiny_model):
    run = start_training(own, tiny_model)
    [worker], [job] = own.processes("webapp.cli", "worker"), own.job_processes(run)
    job.suspend()
    worker.kill()
    wait_until_gone([job], 60)
    wait_until(lambda: own.get(f"runs/{run}/")["attempt"] == 2, 120, lambda: own.output)
    assert "The worker was killed (SIGKILL)" in own.output and "The worker was started again" in own.output


@pytest.mark.full
def test_a_broker_that_cannot_be_restarted_is_reported_and_tried_again(own):
    own.start()
    children = psutil.Process(own.process.pid).children()
    (own.home / "broker").rename(own.home / "elsewhere")
    next(each for each in children if each.name().startswith(("valkey", "redis"))).kill()
    wait_until(lambda: "The broker could not be started again" in own.output, 60, lambda: own.output)
    assert httpx.get(f"{own.url}/healthz", trust_env=False, timeout=30).json()["broker"] == "down"
    run = own.launch(own.create_environment(), "/no/model")
    assert own.get(f"runs/{run}/")["status"] == "queued"
    (own.home / "elsewhere").rename(own.home / "broker")
    assert "was not found" in own.wait_for(run, "failed", seconds=180)["error"]


@pytest.mark.full
def test_a_dead_broker_does_not_hold_up_a_stop(own):
    own.start()
    processes = own.processes()
    (own.home / "broker").rename(own.home / "elsewhere")
    next(each for each in processes if each.name().startswith(("valkey", "redis"))).kill()
    wait_until(lambda: "The broker does not answer" in own.output, 60, lambda: own.output)
    assert own.stop() == 0
    wait_until_gone(processes, 2)


@pytest.mark.full
def test_the_demo_says_why_it_cannot_run_offline_and_is_launched_again(own):
    for start in range(2):
        own.start("--demo")
        demo, *earlier = own.results("runs/")
        assert [run["status"] for run in earlier] == ["failed"] * start
        assert own.sign_in_url.endswith(f"?next=/runs/{demo['id']}/")
        wait_until(lambda: "Coppice is still up" in own.output, 90, lambda: own.output)
        assert own.get(f"runs/{demo['id']}/")["error"].splitlines()[0] in own.output
        own.stop()


@pytest.mark.full
def test_files_in_the_folder_where_it_is_started_are_never_executed(own, tiny_model, tmp_path, monkeypatch):
    (folder := tmp_path / "project").mkdir()
    for name in ("trainer", "rollouts", "webapp", "tokenizers"):
        (folder / f"{name}.py").write_text(f"open({str(tmp_path / 'executed')!r}, 'w')")
    monkeypatch.chdir(folder)
    run = own.start().launch(own.create_environment(), tiny_model, steps=1, learner={"processes": 2})
    own.wait_for(run, "succeeded")
    assert not (tmp_path / "executed").exists()


@pytest.mark.full
@pytest.mark.timeout(600)  # Two starts and four jobs.
def test_a_fork_goes_on_and_is_exported_after_the_home_has_moved(tiny_model, tmp_path):
    old, new = Instance(tmp_path / "old"), Instance(tmp_path / "new")
    try:
        parent = old.start().launch(old.create_environment(), tiny_model, steps=1, lora={"rank": 2})
        old.wait_for(parent, "succeeded")
        [checkpoint] = old.results(f"runs/{parent}/checkpoints/")
        fork = old.post(f"checkpoints/{checkpoint['id']}/forks/", config={"steps": 100_000})["id"]
        old.wait_for(fork, step=1)
        assert old.stop() == 0
        old.home.rename(new.home)
        [saved, *_] = new.start().results(f"runs/{fork}/checkpoints/")[::-1]
        new.wait_for(fork, step=saved["step"] + 1)
        new.post(f"runs/{fork}/stop/")
        new.wait_for(fork, "stopped")
        last = new.results(f"runs/{fork}/checkpoints/")[-1]["id"]
        path = f"exports/{new.post(f'checkpoints/{last}/exports/', format='adapter')['id']}/"
        wait_until(lambda: new.get(path)["ended_at"], 120, lambda: new.get(path))
        assert new.get(path)["status"] == "succeeded", new.get(path)["error"]
    finally:
        new.discard()
        old.discard()
