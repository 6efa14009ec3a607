"""`coppice export`: a checkpoint or rollouts, from the server to a file."""

import time
from pathlib import Path
from typing import Any

from rollouts.errors import CoppiceError
from webapp.cli.client import Client, Refused, patiently
from webapp.cli.destination import Destination
from webapp.cli.following import POLL_SECONDS
from webapp.local.progress import AT_WORK
from webapp.local.terminal import error_console, say


def export_checkpoint(
    client: Client,
    run_id: int,
    *,
    step: int | None,
    best: bool,
    wanted: dict[str, str],
    to: Destination,
    seconds: float,
) -> None:
    """`wanted` is the request's body. A push downloads nothing, unless it is told where to."""
    checkpoint, is_push = _chosen_checkpoint(client, run_id, step, best), "hub_repository" in wanted
    suffix = "" if wanted["dtype"] == "float32" else f"-{wanted['dtype']}"
    name = f"run-{run_id}-step-{checkpoint['step']}-{wanted['format']}{suffix}.zip"
    path = to.path(name) if to.is_given or not is_push else None
    # The repository may have changed since an earlier push.
    statuses = "queued,running" if is_push else "queued,running,succeeded"
    earlier = client.results("exports/", checkpoint=checkpoint["id"], status=statuses)
    export = next((each for each in earlier if wanted.items() <= each.items() and not each["outdated"]), None)
    if export:
        try:
            return _fetch(client, checkpoint, export, to, path, seconds)
        except Refused as refusal:
            if refusal.status != 404:  # Its archive has been cleared away, so it is packed again.
                raise
    export = client.request("POST", f"checkpoints/{checkpoint['id']}/exports/", json=wanted)
    _fetch(client, checkpoint, export, to, path, seconds)


def _chosen_checkpoint(client: Client, run_id: int, step: int | None, best: bool) -> dict[str, Any]:
    if best and step is not None:
        raise CoppiceError("Give --step or --best, not both.")
    client.run(run_id)
    if not (saved := client.results(f"runs/{run_id}/checkpoints/")):
        raise CoppiceError(f"Run {run_id} has no checkpoint.")
    if best:
        if not (scored := [each for each in saved if each["reward_mean"] is not None]):
            raise CoppiceError(f"No checkpoint of run {run_id} has a held-out reward. Give --step instead.")
        return dict(max(scored, key=lambda each: (each["reward_mean"], each["step"])))
    if not (matching := [each for each in saved if step in (None, each["step"])]):
        steps = ", ".join(str(each["step"]) for each in saved)
        raise CoppiceError(f"Run {run_id} has no checkpoint at step {step}. It has: {steps}.")
    return dict(matching[-1])


def _fetch(
    client: Client,
    checkpoint: dict[str, Any],
    export: dict[str, Any],
    to: Destination,
    path: Path | None,
    seconds: float,
) -> None:
    deadline, told = time.monotonic() + seconds, ""
    while export["status"] in AT_WORK:
        if export["phase"] != told:
            say((told := export["phase"]), to=error_console)
        if time.monotonic() > deadline:
            raise CoppiceError(
                f"Export {export['id']} is not ready after {seconds:g} s. It goes on: run this command again."
            )
        time.sleep(POLL_SECONDS)
        export = patiently(client.request, "GET", f"exports/{export['id']}/")
    if export["status"] != "succeeded":
        raise CoppiceError(f"The export {export['status']}. {export['error']}".strip())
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
    client: Client, run_id: int, *, format: str, step: int | None, where: list[str], to: Destination
) -> None:
    given: dict[str, Any] = {} if step is None else {"step": step}
    for condition in where:
        name, equals, value = condition.partition("=")
        if not (name and equals):
            raise CoppiceError(f"--where takes NAME=VALUE, not '{condition}'.")
        given[name] = value
    client.run(run_id)
    path = to.path(f"run-{run_id}-rollouts.{format}")
    to.download(client, f"runs/{run_id}/rollouts/export/", {**given, "format": format}, path, {})
