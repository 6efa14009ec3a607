"""Runs every check, and prints each verdict as it comes."""

import json
import os
import tempfile
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

from webapp.doctor import machine
from webapp.doctor.diagnosis import Diagnosis, within
from webapp.doctor.instance import Examination
from webapp.local.terminal import say
from webapp.monitoring.logs import without_credentials

STYLES = {"ok": "green", "skip": "dim", "warn": "yellow", "fail": "bold red"}


def report(seconds: float, *, as_json: bool) -> int:
    """The exit code: 1 if a check has failed. Warnings are about what only some uses need."""
    home = Path(os.environ.get("COPPICE_HOME") or "~/.coppice").expanduser().absolute()
    findings = {}
    with tempfile.TemporaryDirectory() as scratch:
        for name, check in _checks(home, Examination(home, Path(scratch)), seconds).items():
            found = within(seconds, check)
            found = findings[name] = Diagnosis(found.verdict, without_credentials(found.detail), found.remedy)
            if not as_json:
                say(f"{found.verdict:<5} {name:<11} {found.detail}", STYLES[found.verdict])
                if found.remedy:
                    say(f"{'':<17} -> {found.remedy}")
    failed = [name for name, found in findings.items() if found.verdict == "fail"]
    if as_json:
        print(json.dumps({name: asdict(found) for name, found in findings.items()}, indent=2))
    else:
        say(f"\nFailed: {', '.join(failed)}." if failed else "\nNothing has failed.", "bold")
    return int(bool(failed))


def _checks(home: Path, instance: Examination, seconds: float) -> dict[str, Callable[[], Diagnosis]]:
    return {
        "python": machine.python,
        "home": lambda: machine.home_folder(home),
        "disk": lambda: machine.disk(home),
        "settings": instance.settings,
        "web": instance.web,
        "postgres": instance.postgres,
        "broker": instance.broker,
        "workers": instance.workers,
        "runs": instance.runs,
        "production": instance.production,
        "torch": lambda: machine.torch(seconds),
        "vllm": lambda: machine.vllm(seconds),
        "sandbox": machine.sandbox,
        "hub": machine.hub,
    }
