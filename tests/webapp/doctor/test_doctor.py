"""The hub is always a stand-in or switched off here."""

import json
import socket
import threading
from datetime import timedelta
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest
from django.db import connection
from django.db.migrations.recorder import MigrationRecorder
from django.utils import timezone

from tests.support.instance import Instance
from webapp.doctor import machine
from webapp.doctor.diagnosis import within
from webapp.doctor.instance import Examination
from webapp.execution.worker_report import announce
from webapp.runs.models import Run
from webapp.workers.models import Worker


def doctor(instance, **variables):
    asked = Instance(instance.home, **instance.env | {"HF_HUB_OFFLINE": "1"} | variables)
    done = asked.command("doctor", "--json", "--timeout", 200, timeout=220)
    findings = json.loads(done.stdout)
    assert all(each["remedy"] for each in findings.values() if each["verdict"] in ("warn", "fail"))
    assert done.returncode == any(each["verdict"] == "fail" for each in findings.values())
    return {name: each["verdict"] for name, each in findings.items()}, done.stdout


@pytest.fixture
def closed_port():
    with socket.socket() as never_listening:
        never_listening.bind(("127.0.0.1", 0))
        yield never_listening.getsockname()[1]


@pytest.mark.full
def test_a_new_machine_passes_and_is_left_as_it_was(tmp_path):
    verdicts, _ = doctor(Instance(tmp_path / "home"))
    assert [verdicts[name] for name in ("home", "settings", "torch", "postgres")] == ["ok"] * 3 + ["skip"]
    assert "fail" not in verdicts.values() and not (tmp_path / "home").exists()


@pytest.mark.full
def test_a_running_instance_passes(instance):
    verdicts, output = doctor(instance, COPPICE_PUBLIC_URL="https://coppice.example.com")
    assert {verdicts[name] for name in ("web", "postgres", "broker", "runs", "production")} == {"ok"}, output
    assert "fail" not in verdicts.values(), output


def test_each_fault_is_named_and_no_password(tmp_path, closed_port):
    verdicts, output = doctor(
        Instance(tmp_path / "home"),
        DATABASE_URL=f"postgresql://coppice:sesame@127.0.0.1:{closed_port}/coppice",
        REDIS_URL=f"redis://:sesame@127.0.0.1:{closed_port}/0",
        COPPICE_VLLM_PYTHON=str(tmp_path / "python"),
        COPPICE_PUBLIC_URL="https://coppice.example.com",
        COPPICE_SECRET_KEY="short",
    )
    failed = [name for name, verdict in verdicts.items() if verdict == "fail"]
    assert failed == ["postgres", "broker", "production", "vllm"]
    assert "Check DATABASE_URL" in output and "sesame" not in output


def test_a_check_that_hangs_or_breaks_fails():
    never = threading.Event()
    assert within(0.05, never.wait).detail == "No answer within 0.05 s."
    never.set()
    assert within(60, lambda: 1 / 0).detail == "ZeroDivisionError: division by zero"


def test_a_home_that_others_can_read(tmp_path):
    (tmp_path / "secrets").mkdir()
    for home, secrets, verdict in [(0o700, 0o755, "ok"), (0o755, 0o700, "warn"), (0o755, 0o755, "fail")]:
        tmp_path.chmod(home), (tmp_path / "secrets").chmod(secrets)
        assert machine.home_folder(tmp_path).verdict == verdict
    (tmp_path / "file").touch()
    assert machine.home_folder(tmp_path / "file" / "home").verdict == "fail"


@pytest.mark.parametrize(("gibibytes", "verdict"), [(0.5, "fail"), (5, "warn"), (50, "ok")])
def test_free_disk(tmp_path, monkeypatch, gibibytes, verdict):
    monkeypatch.setattr(machine.shutil, "disk_usage", lambda _: SimpleNamespace(free=gibibytes * 2**30))
    assert machine.disk(tmp_path / "home").verdict == verdict


@pytest.mark.parametrize(("usable", "verdict"), [(0, "fail"), (1, "ok")])
def test_a_gpu_that_torch_cannot_use(monkeypatch, usable, verdict):
    monkeypatch.setattr(machine.hardware, "gpus", lambda: [{"name": "A card"}])
    monkeypatch.setattr(machine, "ASK_TORCH", f"print('2.13.0', {usable})")
    assert machine.torch(200).verdict == verdict


def test_the_hub(monkeypatch, closed_port):
    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_error(404)

    monkeypatch.delenv("HF_HUB_OFFLINE", raising=False)
    monkeypatch.setenv("no_proxy", "*")
    with HTTPServer(("127.0.0.1", 0), Hub) as hub:
        threading.Thread(target=hub.handle_request, daemon=True).start()
        for port, verdict in [(hub.server_port, "ok"), (closed_port, "warn")]:
            monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{port}")
            assert machine.hub().verdict == verdict


@pytest.fixture
def examination(transactional_db, services, settings, monkeypatch, tmp_path):
    monkeypatch.setattr("webapp.doctor.instance.set_up_django", lambda _: None)
    monkeypatch.setenv("DATABASE_URL", services.database_url)
    examined = Examination(Path(settings.COPPICE_HOME), tmp_path)
    assert (examined.settings().verdict, examined.postgres().verdict) == ("ok", "ok")
    return examined


def test_a_migration_that_is_missing(examination):
    recorder = MigrationRecorder(connection)
    recorder.record_unapplied("sessions", "0001_initial")
    try:
        assert "migrations to apply" in examination.postgres().detail
    finally:
        recorder.record_applied("sessions", "0001_initial")


def test_workers_that_are_missing(examination):
    def report(name, queues, age):
        announce(name, queues)
        Worker.objects.filter(name=name).update(accepting=True, seen_at=timezone.now() - timedelta(hours=age))
        return examination.workers().detail

    assert examination.workers().verdict == "fail"
    assert report("tower", ["train"], -1) == "None serves rollouts, control."
    assert report("shed", ["rollouts", "control"], 1) == "Fallen silent: shed"
    assert report("shed", ["rollouts", "control"], -1) == "Up: shed, tower"


def test_runs_that_are_stuck(examination, run):
    def verdict(**fields):
        Run.objects.update(**fields)
        return examination.runs().verdict

    now, hours = timezone.now(), timedelta(hours=2)
    assert verdict(status="queued") == "ok"
    assert verdict(created_at=now - hours) == "warn"
    assert verdict(status="running", attempt_started_at=now, lease_expires_at=now + hours) == "ok"
    assert verdict(attempt_started_at=now - hours) == "warn"
    assert verdict(lease_expires_at=now - hours) == "fail"


@pytest.mark.parametrize(
    ("compiler", "headers", "version", "expected"),
    [
        ("absent-cc", True, "0.36.0", "needs a C compiler"),
        ("sh", False, "0.36.0", "Python.h to build"),
        ("sh", True, "0.31.0", "are supported"),
        ("sh", True, "0.32.0", None),
    ],
)
def test_vllm_beside_a_gpu_needs_a_compiler(tmp_path, monkeypatch, compiler, headers, version, expected):
    python = tmp_path / "python"
    python.write_text(f'#!/bin/sh\ncase "$2" in *sysconfig*) echo {tmp_path};; *) echo {version};; esac\n')
    python.chmod(0o755)
    if headers:
        (tmp_path / "Python.h").touch()
    monkeypatch.setenv("COPPICE_VLLM_PYTHON", str(python))
    monkeypatch.setenv("CC", compiler)
    monkeypatch.setattr(machine.hardware, "gpus", lambda: [{"name": "H100"}])
    found = machine.vllm(60)
    assert expected in found.detail if expected else found.verdict == "ok"
