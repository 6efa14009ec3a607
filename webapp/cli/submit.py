"""`coppice run`: submits a run file and follows the run."""

import hashlib
import json
import re
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from rollouts.errors import CoppiceError
from webapp.cli.client import Client, connect, patiently
from webapp.cli.following import follow
from webapp.local.terminal import console, error_console, say, step
from webapp.run_files.run_file import MAX_NAME_LENGTH, NewEnvironment, RunFile, load_run_file


def submit(path: Path, url: str | None, *, key: str | None, detach: bool) -> int:
    """The command's exit code."""
    if key is not None and not re.fullmatch(r"[!-~]([ -~]{0,253}[!-~])?", key):
        raise CoppiceError(
            "--key takes from 1 to 255 printable ASCII characters, with no space at either end."
        )
    run_file = load_run_file(path)
    remarks = error_console if detach else console  # A script that detaches reads the id alone.
    with connect(url) as client:
        fingerprint = _fingerprint(run_file) if key else ""
        if earlier := key and _launched_under(client, key, fingerprint):
            say(f"The key '{key}' has launched this run already, so nothing is uploaded.", to=remarks)
            run = earlier
        else:
            body = _uploaded(client, run_file, quietly=detach)
            if key:
                headers = {"Idempotency-Key": key, "Idempotency-Fingerprint": fingerprint}
                run = patiently(client.request, "POST", "runs/", json=body, headers=headers)
            else:
                run = client.request("POST", "runs/", json=body)
        if detach:
            print(run["id"])
            return 0
        return follow(client, run, is_new=not earlier)


def _fingerprint(run_file: RunFile) -> str:
    """Stands for the file and all that it refers to. The body cannot, since each upload gets a new id."""

    def described(environment: NewEnvironment | int) -> Any:
        if isinstance(environment, int):
            return environment
        datasets = {field: _digest(source) for field, source in environment.datasets.items()}
        # The server keeps the fingerprint unsealed, so secrets' values stay out of it.
        return [environment.name, datasets, environment.spec, sorted(environment.secrets)]

    whole = [run_file.launch, [(described(each), weight) for each, weight in run_file.environments]]
    return hashlib.sha256(json.dumps(whole, sort_keys=True).encode()).hexdigest()


def _digest(source: Path | int) -> str | int:
    if isinstance(source, int):
        return source
    with source.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _launched_under(client: Client, key: str, fingerprint: str) -> dict[str, Any] | None:
    if not (used := client.results("launch-keys/", key=key)):
        return None
    if used[0]["fingerprint"] != fingerprint:
        raise CoppiceError(
            f"The key '{key}' launched run {used[0]['run']} with other settings, code or data. "
            "Give a new --key to launch this one."
        )
    return client.run(used[0]["run"])


def _uploaded(client: Client, run_file: RunFile, *, quietly: bool) -> dict[str, Any]:
    """The body of `POST runs/`, once the server has what it names."""
    mix = [
        {"environment": _id_of(client, environment, run_file.launch["project"], quietly), "weight": weight}
        for environment, weight in run_file.environments
    ]
    chosen = {"environments": mix} if len(mix) > 1 else {"environment": mix[0]["environment"]}
    return {**run_file.launch, **chosen}


def _id_of(client: Client, environment: NewEnvironment | int, project: int | None, quietly: bool) -> int:
    if isinstance(environment, int):
        return environment
    datasets = {}
    for field, source in environment.datasets.items():
        if isinstance(source, Path):
            with nullcontext() if quietly else step(f"Uploading {source}"):
                source = client.upload(
                    source, f"{environment.name}: {source.name}"[:MAX_NAME_LENGTH], project
                )
        datasets[field] = source
    body = {"name": environment.name, "project": project, **datasets, **environment.spec}
    return int(client.request("POST", "environments/", json={**body, "secrets": environment.secrets})["id"])
