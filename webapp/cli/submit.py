"""`coppice run`: submits a run file and follows the run."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from coppice.connection import Connection
from coppice.environments import Definition
from coppice.launching import check_key, launch
from webapp.cli.following import follow
from webapp.local.terminal import console, error_console, say, step
from webapp.run_files.run_file import load_run_file


def submit(
    path: Path, connect: Callable[[], AbstractContextManager[Connection]], *, key: str | None, detach: bool
) -> int:
    """The command's exit code. It connects only once the file is known to be right."""
    check_key(key, "--key")
    run_file = load_run_file(path)
    mix = [
        (
            each if isinstance(each, int) else Definition(each.name, each.datasets, each.spec, each.secrets),
            weight,
        )
        for each, weight in run_file.environments
    ]

    def uploading(source: Path) -> AbstractContextManager[object]:
        return nullcontext() if detach else step(f"Uploading {source}")

    with connect() as client:
        run, is_new = launch(client, run_file.launch, mix, key=key, option="--key", uploading=uploading)
        if not is_new:
            remarks = error_console if detach else console  # A script that detaches reads the id alone.
            say(f"The key '{key}' has launched this run already, so nothing is uploaded.", to=remarks)
        if detach:
            print(run["id"])
            return 0
        return follow(client, run, is_new=is_new)
