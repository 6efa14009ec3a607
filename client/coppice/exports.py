"""Has a checkpoint packed, and saves downloads so that nothing appears until it is whole."""

import tempfile
import time
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from coppice import following
from coppice.connection import Connection
from coppice.errors import ApiError, CoppiceError
from coppice.records import Json
from coppice.threads import pause


def chosen_checkpoint(
    connection: Connection, run_id: int, step: int | None, best: bool, dashes: str = ""
) -> Json:
    """The last, unless told otherwise. `dashes` come before the options' names on a command line."""
    if best and step is not None:
        raise CoppiceError(f"Give {dashes}step or {dashes}best, not both.")
    connection.record("run", run_id)
    if not (
        saved := connection.results(f"runs/{run_id}/checkpoints/", **({"order": "best"} if best else {}))
    ):
        raise CoppiceError(f"Run {run_id} has no checkpoint.")
    if best:
        if not (scored := [each for each in saved if each["reward_mean"] is not None]):
            raise CoppiceError(
                f"No checkpoint of run {run_id} has a held-out reward. Give {dashes}step instead."
            )
        return scored[0]
    if not (matching := [each for each in saved if step in (None, each["step"])]):
        steps = ", ".join(str(each["step"]) for each in saved)
        raise CoppiceError(f"Run {run_id} has no checkpoint at step {step}. It has: {steps}.")
    return matching[-1]


def export(
    connection: Connection,
    checkpoint: int,
    wanted: Json,
    fetch: Callable[[Json], object],
    *,
    seconds: float,
    tell: Callable[[str], object] = lambda phase: None,
) -> Json:
    """Gives `fetch` an export that has succeeded: an earlier one if it can. `wanted` is the request's body."""

    def fetched(record: Json) -> Json:
        record = _awaited(connection, record, seconds, tell)
        fetch(record)
        return record

    # The repository may have changed since an earlier push.
    statuses = "queued,running" if "hub_repository" in wanted else "queued,running,succeeded"
    earlier = connection.results("exports/", checkpoint=checkpoint, status=statuses)
    if same := [each for each in earlier if wanted.items() <= each.items() and not each["outdated"]]:
        try:
            return fetched(same[0])
        except ApiError as error:
            if error.status != 404:  # Its archive has been cleared away, so it is packed again.
                raise
    return fetched(connection.request("POST", f"checkpoints/{checkpoint}/exports/", json=wanted))


def _awaited(connection: Connection, record: Json, seconds: float, tell: Callable[[str], object]) -> Json:
    deadline, told = time.monotonic() + seconds, ""
    while record["status"] in following.AT_WORK:
        if record["phase"] != told:
            tell(told := record["phase"])
        if time.monotonic() > deadline:
            raise CoppiceError(
                f"Export {record['id']} is not ready after {seconds:g} s. It goes on: run this command again."
            )
        pause(following.POLL_SECONDS)
        record = connection.record("export", record["id"])
    if record["status"] != "succeeded":
        raise CoppiceError(f"The export {record['status']}. {record['error']}".strip())
    return record


def unused_folder(folder: Path, option: str = "folder") -> Path:
    """Nothing replaces one: a slip of the hand would delete whatever it holds."""
    if not folder.parent.is_dir():
        raise CoppiceError(f"There is no folder {folder.parent}.")
    if folder == Path.cwd() or (folder.exists() and (not folder.is_dir() or any(folder.iterdir()))):
        raise CoppiceError(f"{folder} is in use. Remove it, or give another {option}.")
    return folder


@contextmanager
def saving(path: Path, *, unpack: bool) -> Iterator[IO[bytes]]:
    """What is written becomes the file `path`, or with `unpack` is an archive that becomes that folder."""
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".coppice-") as scratch:
        partial = Path(scratch) / "download"
        with partial.open("wb") as file:
            yield file
        (_unpacked(partial) if unpack else partial).replace(path)


def _unpacked(archive: Path) -> Path:
    (folder := archive.with_name("unpacked")).mkdir()
    try:
        with zipfile.ZipFile(archive) as packed:
            packed.extractall(folder)  # It makes no links, and keeps every name within the folder.
    except zipfile.BadZipFile as error:
        raise CoppiceError(f"The download is damaged: {error}") from None
    return folder
