"""Lets forks find their checkpoints after the home has moved."""

import json
import os

from django.conf import settings

from rollouts.modeling.files import MOVED_VARIABLE
from webapp.bench.models import Fork


def follow_moves() -> None:
    """A fork's settings and adapters name a folder, but its record names the checkpoint. The two show each move."""
    moves = {}
    columns = ("run__config", "checkpoint__run", "checkpoint__relative_path")
    for config, run, relative_path in Fork.objects.values_list(*columns).iterator():
        former, found, _ = config["model"].rpartition(f"/runs/{run}/{relative_path}")
        if found:
            moves[f"{former}/runs/"] = f"{settings.COPPICE_HOME}/runs/"
    os.environ[MOVED_VARIABLE] = json.dumps(moves)
