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
from webapp.cli.submit import values_set
from webapp.local.terminal import console, error_console, plain, say

COLOURS = {"running": "blue", "succeeded": "green", "paused": "yellow", "failed": "red"}
UNWRAPPED_WIDTH = 1000


def list_records(
    client: Connection, kind: str, filters: dict[str, Any], *, limit: int, as_json: bool
) -> None:
    given = {name: value for name, value in filters.items() if value is not None}
    if kind != "checkpoints":
        found = list(islice(client.each(f"{kind}/", **given, page_size=min(limit + 1, 1000)), limit + 1))
    elif "run" in given:
        found = client.results(f"runs/{given.pop('run')}/checkpoints/", **given)[::-1]
    else:
        raise CoppiceError("Say whose checkpoints to list, with --run.")
    if as_json:
        print(json.dumps(found[:limit], indent=2))
    elif found:
        if not console.is_terminal:  # One line for each record, for grep.
            console.width = UNWRAPPED_WIDTH
        console.print((_table if kind == "runs" else _plain_table)(found[:limit]), crop=False)
    else:
        say(
            f"No {kind[:-1]} matches." if any(given.values()) else f"There are no {kind} yet.",
            to=error_console,
        )
    if len(found) > limit:
        say(f"These are the newest {limit}. Raise --limit for more.", "dim", to=error_console)


def _plain_table(records: list[dict[str, Any]]) -> Table:
    titles = {"id": "ID", "name": "Name", "step": "Step", "format": "Format", "status": "Status"}
    titles |= {"row_count": "Rows", "size_bytes": "Bytes", "tags": "Tags"}
    fields = [field for field in titles if field in records[0]]
    table = Table(*(Column(titles[field], overflow="fold") for field in fields), box=None, pad_edge=False)
    for record in records:
        values = (", ".join(record[field]) if field == "tags" else record[field] for field in fields)
        table.add_row(*(plain(" ".join(str("" if each is None else each).split())) for each in values))
    return table


def _table(runs: list[dict[str, Any]]) -> Table:
    table = Table(
        Column("ID", justify="right", no_wrap=True),
        Column("Name", overflow="fold"),
        Column("Status", no_wrap=True),
        Column("Step", justify="right", no_wrap=True),
        Column("Model", overflow="fold"),
        Column("Created", no_wrap=True),
        Column("Best", justify="right", no_wrap=True),
        Column("Tags", overflow="fold"),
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
            "" if (best := run.get("best_held_out_reward")) is None else f"{best:.3f}",
            plain(", ".join(run.get("tags", ()))),
        )
    return table


def changes_for(
    client: Connection, run_id: int, settings: list[str], *, newest_revision: bool
) -> dict[str, Any] | None:
    """The body of `resume/`. A setting's value is read as in a run file."""
    values = values_set(settings)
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
