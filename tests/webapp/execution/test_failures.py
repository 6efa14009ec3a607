import subprocess
import sys
import threading

import pytest

from rollouts import CoppiceError
from webapp.environments.encryption import encrypt
from webapp.environments.models import Secret
from webapp.execution import supervisor
from webapp.execution.child import describe_failure
from webapp.execution.supervisor import supervise
from webapp.runs.models import Run
from webapp.runs.services import pause_run

FAULTY_PROVIDER = """
from rollouts.providers.single_turn import SingleTurn

async def play(*_):
    raise LookupError("a bug in the provider")

SingleTurn.play = play
"""


@pytest.mark.full
def test_a_collector_that_raises_fails_the_run_with_its_traceback(tiny_run, patch_jobs):
    patch_jobs(FAULTY_PROVIDER)
    supervise(Run, tiny_run.pk)
    tiny_run.refresh_from_db()
    assert (tiny_run.status, tiny_run.lease_expires_at) == ("failed", None)
    assert (
        tiny_run.error.startswith("LookupError: a bug in the provider\n\nTraceback")
        and "in play" in tiny_run.error
    )
    assert set(tiny_run.groups.values_list("status", flat=True)) == {"dropped"}


@pytest.mark.parametrize("end", ["os._exit(75)", "os.kill(os.getpid(), 15)"], ids=["saved", "at-once"])
@pytest.mark.parametrize(
    ("asker", "outcome"),
    [("nobody", ("queued", 1)), ("user", ("paused", 0)), ("systemd", ("queued", 0))],
    ids=["nobody", "user", "systemd"],
)
def test_a_sigterm_costs_a_restart_unless_it_was_asked_for(
    tiny_run, patch_jobs, monkeypatch, end, asker, outcome
):
    patch_jobs(f"import os, sys; sys.stdin.buffer.read(1); {end}")
    shutting_down, watch = threading.Event(), supervisor._watch
    monkeypatch.setattr(supervisor, "shutting_down", shutting_down)
    monkeypatch.setattr(supervisor, "SHUTDOWN_LAG_SECONDS", 0 if asker == "nobody" else 60)

    def ask_once_it_has_ended(*arguments):
        cause = watch(*arguments)
        if asker == "user":
            pause_run(tiny_run)
        elif asker == "systemd":
            threading.Timer(0.3, shutting_down.set).start()
        return cause

    monkeypatch.setattr(supervisor, "_watch", ask_once_it_has_ended)
    supervise(Run, tiny_run.pk)
    tiny_run.refresh_from_db()
    assert (tiny_run.status, tiny_run.restarts) == outcome
    assert any("SIGTERM" in notice for notice in tiny_run.notices) == (asker == "nobody")


def test_a_lost_key_fails_the_run_and_says_what_to_do(tiny_run, settings):
    Secret.objects.create(
        environment=tiny_run.first.revision.environment, name="KEY", sealed=encrypt("open sesame")
    )
    settings.ENCRYPTION_KEY = "another"
    supervise(Run, tiny_run.pk)
    tiny_run.refresh_from_db()
    assert tiny_run.status == "failed"
    assert (
        "KEY of environment 'words' cannot be decrypted" in tiny_run.error
        and "enter the secret again" in tiny_run.error
    )


def test_an_error_raised_on_purpose_needs_no_traceback():
    assert describe_failure(ExceptionGroup("", [ExceptionGroup("", [CoppiceError("Why.")])])) == "Why."


def test_the_web_process_loads_no_torch(monkeypatch):
    monkeypatch.setenv("DJANGO_SETTINGS_MODULE", "webapp.settings")
    code = "import sys, webapp.asgi, webapp.urls, webapp.execution.tasks; print('torch' in sys.modules)"
    assert (
        subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=60).stdout
        == "False\n"
    )
