"""The faults. Each takes a run that is training and a seeded random source, and returns once its harm is done."""

import contextlib
import errno
import functools
import os
import resource
import shutil
import signal
import time

import httpx
import psutil
import redis
from celery import Celery

from tests.faults.stack import DISK_MEGABYTES, PATIENCE_SECONDS
from tests.faults.victim import STEPS, Missed
from tests.support.waiting import is_alive, wait_until


def kill_learner(run, _):
    run.stack.kill([run.learner()])


def kill_learner_as_it_starts(run, chance):
    kill_learner(run, chance)
    starting = run.learner()
    time.sleep(chance.uniform(0, 1))
    run.stack.kill([starting])


def kill_fork_server(run, _):
    run.learner()
    run.stack.kill(run.stack.alive("webapp.execution.fork_server"))


def kill_collector(run, _):
    run.stack.kill([run.collector()])


def kill_at_checkpoint(stage, run, _):
    tripwire = run.stack.tripwire
    tripwire.with_suffix(".new").write_text(stage)
    tripwire.with_suffix(".new").rename(tripwire)
    try:
        run.wait(lambda: not tripwire.exists(), f"a checkpoint to reach the stage '{stage}'")
    finally:
        tripwire.unlink(missing_ok=True)


def kill_worker(run, _):
    worker, *jobs = _worker_and_jobs(run)
    run.stack.kill([worker])
    run.stack.wait_until_gone(jobs)


def terminate_worker(run, _):
    worker, *jobs = _worker_and_jobs(run)
    run.stack.send([worker], psutil.Process.terminate)
    run.stack.wait_until_gone([worker, *jobs])


def wake_frozen_worker(run, _):
    stack = run.stack
    stack.add_worker()
    frozen = worker, *jobs = _worker_and_jobs(run)
    stack.send(frozen, psutil.Process.suspend)
    try:
        attempt = run.state.attempt
        run.wait(lambda: run.state.attempt > attempt, "its lease to move on")
        run.wait_for_steps(1)
        made = "SELECT count(*) FROM runs_step WHERE run_id = %s AND attempt <= %s"
        before = stack.ask(made, run.id, attempt)
    finally:
        stack.send(frozen, psutil.Process.resume)
    stack.wait_until_gone(jobs)
    assert stack.ask(made, run.id, attempt) == before, "An attempt stored a step after it had lost its lease."
    assert is_alive(worker), "The worker did not survive its sleep."


def kill_web_server(run, _):
    def answers():
        with contextlib.suppress(httpx.TransportError):
            return run.stack.api.get(f"runs/{run.id}/").is_success

    run.stack.kill(run.stack.alive("webapp.local.web"))
    wait_until(answers, PATIENCE_SECONDS, "The web server is still away.")


def kill_stack(run, _):
    run.stack.kill(run.stack.alive())
    run.stack.start()


def kill_up_and_guard(run, _):
    """Which leaves Postgres, the broker, the web server, the worker and the run as orphans."""
    stack = run.stack
    orphans = psutil.Process(stack.process.pid).children()
    stack.kill([psutil.Process(stack.process.pid), *stack.alive("webapp.local.guard")])
    stack.start()
    stack.wait_until_gone(orphans)


def terminate_stack(run, _):
    run.stack.shut_down()
    run.stack.start()


def restart_postgres(run, chance):
    """A clean shutdown, an immediate one, or a kill."""
    postgres, number = (
        run.stack.server("postgres"),
        chance.choice([signal.SIGINT, signal.SIGQUIT, signal.SIGKILL]),
    )
    run.stack.send([postgres], lambda process: process.send_signal(number))
    run.stack.wait_until_gone([postgres])


def wipe_broker(run, _):
    with redis.Redis.from_url(run.stack.services.redis_url) as broker:
        broker.flushall()


def kill_broker(run, _):
    """With the learner, whose next attempt must then be woken through the new broker."""
    run.stack.kill([run.stack.server("valkey", "redis"), run.learner()])


def deliver_twice(run, _):
    """Again and again, while the run is running, queued and starting."""
    stack, before, learner = run.stack, run.state, run.learner()
    with Celery(broker=stack.services.redis_url, set_as_current=False) as celery:

        def deliver():
            for (name,) in stack.ask("SELECT name FROM workers_worker WHERE accepting") * 2:
                celery.send_task("coppice.supervise", ["runs.run", run.id, name], queue=f"train.{name}")
            state = run.state
            return state.attempt > before.attempt and state.phase == "Training"

        deliver()
        stack.send([learner], psutil.Process.terminate)
        run.wait(deliver, "its next attempt")
    # On a busy machine a short lease may also lapse by itself.
    lapsed = "stopped answering" in str(stack.get(f"runs/{run.id}/")["notices"])
    assert lapsed or run.state.attempt == before.attempt + 1, "A task that came twice was run twice."


def fill_disk(run, _):
    """It must fail the run, since only a person can make room."""
    stack, ballast = run.stack, run.stack.disk / "ballast"

    def has_failed():
        """It frees room as it drops old checkpoints, so the disk is topped up."""
        if stack.has_own_disk:
            with contextlib.suppress(OSError), ballast.open("ab", buffering=0) as file:
                while file.tell() < DISK_MEGABYTES * 2**20:
                    file.write(bytes(2**20))
        else:
            learners = stack.alive("webapp.execution.child", "runs.run")
            stack.send(learners, lambda process: process.rlimit(resource.RLIMIT_FSIZE, (4096, 4096)))
        return run.state.status == "failed"

    try:
        run.wait(has_failed, "it to fail")
    finally:
        ballast.unlink(missing_ok=True)
    error, cause = run.state.error, os.strerror(errno.ENOSPC if stack.has_own_disk else errno.EFBIG)
    assert cause in error.partition("\n")[0], f"It does not name the cause: {error}"
    stack.post(f"runs/{run.id}/resume/")


def damage_checkpoint(run, chance):
    """The newest is cut short, has a bit turned, or is deleted."""
    stack = run.stack

    def resumable():
        newest = [stack.disk / str(run.id) / each for each in run.checkpoints()][:2]
        return sum((each / "optimizer.pt").exists() for each in newest) == 2

    run.wait(resumable, "two checkpoints")
    run.wait_for_steps(1)  # So it is not in the middle of resuming from the newest.
    stack.send([learner := run.learner()], psutil.Process.suspend)
    path, step = next(iter(run.checkpoints().items()))
    if step == STEPS:
        stack.send([learner], psutil.Process.resume)
        raise Missed
    file = stack.disk / str(run.id) / path / chance.choice(["model.safetensors", "optimizer.pt"])
    match chance.randrange(3):
        case 0:
            os.truncate(file, file.stat().st_size // 2)
        case 1:
            _turn_a_bit(file)
        case _:
            shutil.rmtree(file.parent)
    stack.kill([learner])
    # Unless a newer one was being recorded at that very moment.
    run.wait(lambda: next(iter(run.checkpoints())) != path, "another checkpoint to take its place")
    if next(iter(run.checkpoints().values())) <= step:
        assert f"step {step} cannot be resumed" in str(stack.get(f"runs/{run.id}/")["notices"])


def change_base(run, _):
    """It must fail the run, since only a person has the original."""
    run.wait(run.checkpoints, "a checkpoint")
    learner, weights = run.learner(), run.model / "model.safetensors"
    _turn_a_bit(weights)
    try:
        run.stack.kill([learner])
        run.wait(lambda: run.state.status == "failed", "it to fail")
    finally:
        _turn_a_bit(weights)
    assert "has changed since step" in run.state.error, f"It does not name the cause: {run.state.error}"
    run.stack.post(f"runs/{run.id}/resume/")


def kill_reward_server(run, _):
    def servers():
        return run.stack.alive("rollouts.sandbox.server")

    run.stack.kill(run.wait(servers, "a reward's process"))
    run.wait(servers, "another in its place")


def limit_judge(run, _):
    """For longer than the retries of a request that is told no time would last."""
    judge, before = run.stack.judge, run.stack.judge.refusals
    judge.limited_until = time.monotonic() + 15
    run.wait(lambda: judge.refusals > before, "the judge to be asked")
    run.wait(lambda: time.monotonic() > judge.limited_until, "the limit to pass")
    run.wait_for_steps(1)
    assert judge.refusals - before <= 2 * judge.CONCURRENCY, f"It asked {judge.refusals - before} times."
    lost = "SELECT count(*) FROM trajectories_rollout WHERE run_id = %s AND scores::text LIKE %s"
    assert run.stack.ask(lost, run.id, "%The judge%") == [(0,)], "The judge's limit cost a rollout its score."


def _turn_a_bit(file):
    data = bytearray(file.read_bytes())
    data[-4] ^= 1
    file.write_bytes(data)


def _worker_and_jobs(run):
    try:
        worker = next(each for each in run.learner().parents() if "webapp.cli" in each.cmdline())
        staying = run.stack.alive("webapp.execution.fork_server")
        return [worker, *(each for each in worker.children(recursive=True) if each not in staying)]
    except (psutil.NoSuchProcess, StopIteration):
        raise Missed from None


STAGES = ("weights written", "rest written", "renamed", "before publishing")
OF_JOBS = {
    "learner killed": kill_learner,
    "learner killed as it starts": kill_learner_as_it_starts,
    "collector killed": kill_collector,
    **{f"checkpoint: {stage}": functools.partial(kill_at_checkpoint, stage) for stage in STAGES},
    "task delivered twice": deliver_twice,
    "disk filled": fill_disk,
    "worker terminated": terminate_worker,
    "checkpoint damaged": damage_checkpoint,
    "base model changed": change_base,
}
OF_SERVICES = {
    "worker killed": kill_worker,
    "fork server killed": kill_fork_server,
    "frozen worker woken": wake_frozen_worker,
    "web server killed": kill_web_server,
    "whole stack killed": kill_stack,
    "whole stack terminated": terminate_stack,
    "coppice up killed, leaving orphans": kill_up_and_guard,
    "Postgres restarted": restart_postgres,
    "broker wiped": wipe_broker,
    "broker and learner killed": kill_broker,
    "reward server killed": kill_reward_server,
    "judge rate-limited": limit_judge,
}
KINDS = OF_JOBS | OF_SERVICES
NEED_A_PERSON = ("disk filled", "base model changed")
