"""Lets runs find the checkpoints that they name after the home has moved."""

import json
import os
from contextlib import suppress
from pathlib import Path

from django.conf import settings

from rollouts.modeling.files import MOVED_VARIABLE
from webapp.bench.models import Fork

PATHS_FILE = "paths.txt"
"""In the home: each path that it has had while a job ran."""


def follow_moves() -> None:
    """A fork shows a move too: its settings and adapters name a folder, but its record names the checkpoint."""
    moves = {f"{former}/runs/": f"{settings.COPPICE_HOME}/runs/" for former in _former_paths()}
    columns = ("run__config", "checkpoint__run", "checkpoint__relative_path")
    for config, run, relative_path in Fork.objects.values_list(*columns).iterator():
        former, found, _ = config["model"].rpartition(f"/runs/{run}/{relative_path}")
        if found:
            moves[f"{former}/runs/"] = f"{settings.COPPICE_HOME}/runs/"
    os.environ[MOVED_VARIABLE] = json.dumps(moves)


def _former_paths() -> set[str]:
    """Notes the present one, for later."""
    home, known = Path(settings.COPPICE_HOME), set[str]()
    with suppress(OSError), (home / PATHS_FILE).open("a+", errors="surrogateescape") as file:
        file.seek(0)
        if str(home) not in (known := set(filter(None, file.read().splitlines()))):
            file.write(f"{home}\n")
    return known - {str(home)}
