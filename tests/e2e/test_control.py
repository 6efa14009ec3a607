"""Pausing, resuming, stopping and failing."""

import os
from collections import Counter
from contextlib import suppress

import psutil

from tests.support.instance import ROWS
from tests.support.waiting import is_alive, wait_until

FAILS_ON_IMPORT = """
import os, time

while not os.path.exists({signal!r}):
    time.sleep(0.02)
raise RuntimeError("the answer key is missing")

def reward(completion):
    return 0
"""


def in_session(leader):
    """Finds orphans too, which are no longer anyone's descendants."""
    found = []
    for process in psutil.process_iter():
        with suppress(ProcessLookupError):
            if os.getsid(process.pid) == leader and is_alive(process):
                found.append(process)
    return found


def test_pause_and_resume_train_every_task_once_and_stop_keeps_a_checkpoint(
    instance, environment, tiny_model
):
    run = instance.launch(environment, tiny_model, steps=100_000, shuffle=False, eval={"every": None})
    instance.wait_for(run, step=2)
    instance.post(f"runs/{run}/pause/")
    paused_at = instance.wait_for(run, "paused")["step"]
    assert not instance.job_processes(run)

    instance.post(f"runs/{run}/resume/")
    instance.wait_for(run, step=paused_at + 4)
    instance.post(f"runs/{run}/stop/")
    last = instance.wait_for(run, "stopped")["step"]
    assert not instance.job_processes(run)
    assert instance.api.post(f"runs/{run}/resume/").status_code == 409
    assert instance.results(f"runs/{run}/checkpoints/")[-1]["step"] == last
    assert [each["step"] for each in instance.results(f"runs/{run}/metrics/")] == list(range(1, last + 1))

    rollouts = instance.results(f"runs/{run}/rollouts/", page_size=1000)
    trained = Counter({each["group"]: each["task"] for each in rollouts if each["step"]}.values())

    def first_tasks(steps):
        return Counter(draw % len(ROWS) for draw in range(2 * steps))

    # Sampling runs one step ahead, so a step may take a group of the next in place of one of its own.
    assert trained.total() == 2 * last
    assert first_tasks(last - 1) <= trained <= first_tasks(last + 1)


def test_a_failure_shows_its_cause_and_leaves_no_process(instance, tiny_model, tmp_path):
    seen = tmp_path / "seen"
    code = FAILS_ON_IMPORT.format(signal=str(seen))
    broken = instance.create_environment(rewards=[{"kind": "python", "code": code}])
    run = instance.launch(broken, tiny_model)
    [job] = wait_until(lambda: instance.job_processes(run), 60, "the job has not started")
    seen.touch()
    assert "the answer key is missing" in instance.wait_for(run, "failed")["error"]
    assert not in_session(job.pid)
