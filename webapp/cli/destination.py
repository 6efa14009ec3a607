"""Where a download goes, and its progress bar."""

import json
import sys
from pathlib import Path
from typing import IO, Any

from rich.filesize import decimal
from rich.progress import (
    BarColumn,
    DownloadColumn,
    Progress,
    SpinnerColumn,
    TimeRemainingColumn,
    TransferSpeedColumn,
)

from coppice.connection import Connection
from coppice.exports import saving, unused_folder
from rollouts.errors import CoppiceError
from webapp.local.terminal import error_console, say

STANDARD_OUTPUT = Path("-")


class Destination:
    """A file, standard output, or a `folder` that an archive becomes. Each appears only once it is whole."""

    def __init__(
        self, output: Path | None, *, overwrite: bool, as_json: bool, folder: Path | None = None
    ) -> None:
        self._output, self._overwrite, self._as_json = output or Path(), overwrite, as_json
        self._folder, self._has_both, self.is_given = folder, bool(output and folder), bool(output or folder)

    def path(self, default_name: str) -> Path:
        if self._has_both:
            raise CoppiceError("Give --output or --folder, not both.")
        if self._folder:
            return unused_folder(self._folder.resolve(), "--folder")
        if self._output == STANDARD_OUTPUT:
            return STANDARD_OUTPUT
        path = self._output / default_name if self._output.is_dir() else self._output
        if not path.parent.is_dir():
            raise CoppiceError(f"There is no folder {path.parent}.")
        if path.exists() and not path.is_file():
            raise CoppiceError(f"{path} is not a plain file. For standard output, give -o -.")
        if path.exists() and not self._overwrite:
            raise CoppiceError(f"{path} exists. Give --force to replace it, or another --output.")
        return path

    def download(
        self, client: Connection, route: str, query: dict[str, Any], path: Path, facts: dict[str, Any]
    ) -> None:
        if path == STANDARD_OUTPUT:
            _copy(client, route, query, sys.stdout.buffer)
            return
        with saving(path, unpack=bool(self._folder)) as file:
            size = _copy(client, route, query, file)
        self.tell(
            f"Saved {path} ({decimal(size)}).", {"path": str(path.resolve()), "size_bytes": size, **facts}
        )

    def tell(self, outcome: str, facts: dict[str, Any]) -> None:
        if self._as_json:
            print(json.dumps(facts, indent=2))
        else:
            say(outcome, "green")


def _copy(client: Connection, route: str, query: dict[str, Any], file: IO[bytes]) -> int:
    columns = SpinnerColumn(), BarColumn(), DownloadColumn(), TransferSpeedColumn(), TimeRemainingColumn()
    is_shown = error_console.is_terminal and not file.isatty()
    bar = Progress(
        *columns, console=error_console, transient=True, redirect_stdout=False, disable=not is_shown
    )
    size = 0
    with client.download(route, query) as response, bar:
        task = bar.add_task("", total=int(response.headers.get("Content-Length", 0)) or None)
        for chunk in response.iter_bytes():
            size += file.write(chunk)
            bar.update(task, completed=response.num_bytes_downloaded)
    return size
