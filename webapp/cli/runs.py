"""`coppice list`, `stop`, `pause` and `resume`."""

import json
from datetime import datetime
from itertools import islice
from typing import Any

from rich.table import Column, Table

from coppice import run as remote
from coppice.connection import Connection
from rollouts.errors import CoppiceError
from trainer.config.changes import nested
from webapp.local.terminal import console, error_console, plain, say
from webapp.run_files.yaml_file import load_yaml

COLOURS = {"running": "blue", "succeeded": "green", "paused": "yellow", "failed": "red"}
UNWRAPPED_WIDTH = 1000


def list_runs(client: Connection, filters: dict[str, Any], *, limit: int, as_json: bool) -> None:
    given = {name: value for name, value in filters.items() if value is not None}
    found = list(islice(client.each("runs/", **given, page_size=min(limit + 1, 1000)), limit + 1))
    if as_json:
        print(json.dumps(found[:limit], indent=2))
    elif found:
        console.print(_table(found[:limit]), crop=False)
    else:
        say("No run matches." if given else "There are no runs yet.", to=error_console)
    if len(found) > limit:
        say(f"These are the newest {limit}. Raise --limit for more.", "dim", to=error_console)


def _table(runs: list[dict[str, Any]]) -> Table:
    table = Table(
        Column("ID", justify="right", no_wrap=True),
        Column("Name", overflow="fold"),
        Column("Status", no_wrap=True),
        Column("Step", justify="right", no_wrap=True),
        Column("Model", overflow="fold"),
        Column("Created", no_wrap=True),
        box=None,
        pad_edge=False,
    )
    for run in runs:
        table.add_row(
            str(run["id"]),
            plain(" ".join(run["name"].split())),
            plain(run["status"], COLOURS.get(run["status"], "")),
            f"{run['step']}/{run['total_steps']}" if run["total_steps"] else str(run["step"] or ""),
            plain(run["config"]["model"]),
            f"{datetime.fromisoformat(run['created_at']).astimezone():%Y-%m-%d %H:%M}",
        )
    if not console.is_terminal:  # One line for each run, for grep.
        console.width = UNWRAPPED_WIDTH
    return table


def changes_for(
    client: Connection, run_id: int, settings: list[str], *, newest_revision: bool
) -> dict[str, Any] | None:
    """The body of `resume/`. A setting's value is read as in a run file."""
    values = {}
    for setting in settings:
        name, _, text = setting.partition("=")
        if not (name and text):
            raise CoppiceError(
                f"--set takes KEY=VALUE, such as optimizer.learning_rate=1e-5, and not '{setting}'."
            )
        values[name] = load_yaml(text)[0]
    body: dict[str, Any] = {"config": nested(values)} if values else {}
    if newest_revision:
        body["revisions"] = [None] * len(client.record("run", run_id)["environments"])
    return body or None


def change_status(
    client: Connection,
    run_id: int,
    action: str,
    *,
    wait: bool,
    as_json: bool,
    body: dict[str, Any] | None = None,
) -> None:
    client.record("run", run_id)
    run = remote.change_status(client, run_id, action, wait=wait, body=body)
    if as_json:
        print(json.dumps(run, indent=2))
    elif run["requested"]:
        say(f"Run {run_id} is saving a checkpoint, and will then be {run['requested']}.")
    else:
        say(f"Run {run_id} {'has' if run['status'] in ('succeeded', 'failed') else 'is'} {run['status']}.")
    if run["status"] == "failed":
        raise CoppiceError(run["error"])
