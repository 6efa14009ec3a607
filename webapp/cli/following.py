"""`coppice follow`."""

import json
from contextlib import closing
from typing import Any

from coppice.connection import Connection
from coppice.following import batches
from webapp.local.progress import RunProgress
from webapp.local.terminal import complain, say

EXIT_DETACHED = 130
SHOWN_EVENTS = "status,step,eval,finding"


def follow(client: Connection, run: dict[str, Any], *, is_new: bool = False) -> int:
    """Shows the run until it is no longer at work. Returns the command's exit code."""
    page = f"{client.url}/runs/{run['id']}/"
    try:
        say(f"Run {run['id']}, {run['name']}: {page}", "bold")
        with closing(RunProgress()) as progress:
            for number, events in enumerate(batches(client, run["id"], type=SHOWN_EVENTS)):
                progress.show(events, lines=is_new or number > 0)
                for finding in (event for event in events if event["type"] == "finding"):
                    say(f"Finding at step {finding['step']}: {finding['title']}", "yellow")
    except KeyboardInterrupt:
        say(f"Detached. The run goes on: see {page}, or `coppice follow {run['id']}`.")
        return EXIT_DETACHED
    if progress.status != "succeeded":
        complain(f"{progress.outcome()}\n{progress.error}".strip())
        return 1
    say(progress.outcome(), "green")
    if checkpoints := client.results(f"runs/{run['id']}/checkpoints/"):
        say(f"Final model: {checkpoints[-1]['path']}")
    return 0


def follow_as_json(client: Connection, run_id: int) -> int:
    """Prints every event of the run, from its first, as a line of JSON."""
    for events in batches(client, run_id):
        for event in events:
            print(json.dumps(event), flush=True)
    return int(client.record("run", run_id)["status"] != "succeeded")
