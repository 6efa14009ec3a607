"""`coppice export`: a checkpoint or rollouts, from the server to a file."""

from pathlib import Path
from typing import Any

from coppice import exports
from coppice.connection import Connection
from rollouts.errors import CoppiceError
from webapp.cli.destination import Destination
from webapp.local.terminal import error_console, say


def export_checkpoint(
    client: Connection,
    run_id: int,
    *,
    step: int | None,
    best: bool,
    wanted: dict[str, str],
    to: Destination,
    seconds: float,
) -> None:
    """`wanted` is the request's body. A push downloads nothing, unless it is told where to."""
    checkpoint, is_push = (
        exports.chosen_checkpoint(client, run_id, step, best, "--"),
        "hub_repository" in wanted,
    )
    suffix = "" if wanted["dtype"] == "float32" else f"-{wanted['dtype']}"
    name = f"run-{run_id}-step-{checkpoint['step']}-{wanted['format']}{suffix}.zip"
    path = to.path(name) if to.is_given or not is_push else None
    exports.export(
        client,
        checkpoint["id"],
        wanted,
        lambda export: _fetch(client, checkpoint, export, to, path),
        seconds=seconds,
        tell=lambda phase: say(phase, to=error_console),
    )


def _fetch(
    client: Connection, checkpoint: dict[str, Any], export: dict[str, Any], to: Destination, path: Path | None
) -> None:
    facts = {"checkpoint": checkpoint["id"], "step": checkpoint["step"], "export": export["id"]}
    facts |= {key: export[key] for key in ("dtype", "logprob_gap", "base_gap", "hub_url")}
    if (gap := export["logprob_gap"]) is not None:
        say(f"In {export['dtype']}, its logprobs are within {gap:.2g} of the checkpoint's.", to=error_console)
    if (gap := export["base_gap"]) is not None:
        say(
            f"On the base without the run's rounding they are within {gap:.2g}: see its README.md.",
            to=error_console,
        )
    if path:
        to.download(client, f"exports/{export['id']}/download/", {}, path, facts)
    else:
        to.tell(f"Pushed to {export['hub_url']}", facts)


def export_rollouts(
    client: Connection, run_id: int, *, format: str, step: int | None, where: list[str], to: Destination
) -> None:
    given: dict[str, Any] = {} if step is None else {"step": step}
    for condition in where:
        name, equals, value = condition.partition("=")
        if not (name and equals):
            raise CoppiceError(f"--where takes NAME=VALUE, not '{condition}'.")
        given[name] = value
    client.record("run", run_id)
    path = to.path(f"run-{run_id}-rollouts.{format}")
    to.download(client, f"runs/{run_id}/rollouts/export/", {**given, "format": format}, path, {})
