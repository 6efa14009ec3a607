"""Whatever a job's code prints or starts is bounded, and ends with it."""

import os
import threading

import psutil

from rollouts.redaction import Redactor
from tests.support.waiting import is_alive, wait_until
from webapp.execution import log_file, supervisor
from webapp.runs.models import Run

DAEMONS = """
import asyncio, pathlib, sys, types

REWARD = '''
import os, subprocess, time

def reward():
    started = subprocess.Popen(["sleep", "600"], start_new_session=True).pid
    if not (forked := os.fork()):
        os.setsid()
        time.sleep(600)
    while os.getsid(forked) != forked:
        time.sleep(0.01)
    open({file!r}, "w").write(f"{{started}} {{forked}}")
    return 1
'''

def perform(lease, secrets):
    from tests.support.scripted import play, python_reward

    return asyncio.run(play(["a"], rewards=[python_reward(REWARD)]))[0].reward == 1

sys.modules["webapp.execution.kinds.run"] = types.SimpleNamespace(perform=perform)
"""


def test_a_rewards_children_in_sessions_of_their_own_end_with_the_job(tiny_run, patch_jobs, tmp_path):
    patch_jobs(DAEMONS.format(file=str(tmp_path / "pids")))
    supervisor.supervise(Run, tiny_run.pk)
    tiny_run.refresh_from_db()
    assert tiny_run.status == "succeeded", tiny_run.error
    pids = set(map(int, (tmp_path / "pids").read_text().split()))
    assert len(pids) == 2
    wait_until(
        lambda: not any(each.pid in pids and is_alive(each) for each in psutil.process_iter()),
        10,
        "They live.",
    )


def logged(text, path):
    redact, (reading, writing) = Redactor({"KEY": "hunter2-hunter2"}), os.pipe()
    (scribe := threading.Thread(target=log_file.write_log, args=[reading, path, redact, redact])).start()
    with os.fdopen(writing, "w") as pipe:
        pipe.write(text)
    scribe.join(60)
    return path.read_text()


def test_a_log_keeps_its_beginning_and_its_end_within_its_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(log_file, "MAX_CHARS", 300_000)
    text = logged("first\n" + f"{'x' * 100_000}\n" * 50 + "Traceback: last\n", tmp_path / "log")
    assert text.startswith("first\n") and text.endswith("x\nTraceback: last\n") and log_file.FULL in text
    assert len(text) < 400_000 + log_file.TAIL_CHARS


def test_an_endless_line_is_cut_and_leaves_no_part_of_a_secret(tmp_path):
    line = ("x" * (log_file.MAX_LINE_CHARS - 5) + "hunter2-hunter2") * 5
    text = logged(f"{line}\nnext\n", tmp_path / "log")
    assert text.endswith(" [cut]\nnext\n") and "hunt" not in text and len(text) < log_file.MAX_LINE_CHARS + 20
