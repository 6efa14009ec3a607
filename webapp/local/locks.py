"""Who is using a home. The system frees both locks when their holders die, however they die.

`up.lock` is held by `coppice up` alone. `tenancy.lock` is held for as long as anything that a command
started may be running, so after a `kill -9` it outlasts the first.
"""

import fcntl
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from rollouts.errors import CoppiceError
from webapp.local.support import tell

URL_FILE = "url"
PEEK_SECONDS = 0.5  # Others hold `up.lock` for an instant, to see whether it is free.
WAIT_SECONDS = 1800  # A first start may include two downloads.


@contextmanager
def sole_server(home: Path) -> Iterator[None]:
    with (home / "up.lock").open("a") as lock:
        deadline = time.monotonic() + PEEK_SECONDS
        while not _try_lock(lock, fcntl.LOCK_EX):
            if time.monotonic() > deadline:
                where = f", at {url}" if (url := running_url(home)) else ""
                raise CoppiceError(
                    f"`coppice up` is already running in {home}{where}. "
                    "For a second instance, set COPPICE_HOME to another folder."
                )
            time.sleep(0.05)
        (home / URL_FILE).unlink(missing_ok=True)
        yield


@contextmanager
def published_url(home: Path, url: str) -> Iterator[None]:
    """Tells other commands that the database is migrated, and where the server is."""
    (home / URL_FILE).write_text(url)
    try:
        yield
    finally:
        (home / URL_FILE).unlink(missing_ok=True)


def running_url(home: Path) -> str | None:
    with (home / "up.lock").open("a") as lock:
        if _try_lock(lock, fcntl.LOCK_SH):
            return None
    try:
        return (home / URL_FILE).read_text() or None
    except FileNotFoundError:
        return None


@contextmanager
def home_in_use(home: Path, *, unless_running: bool = False) -> Iterator[int | None]:
    """Waits for the home to be vacant, and yields the lock's descriptor, which a child may inherit.

    With `unless_running`, this yields None as soon as `coppice up` serves the home.
    """
    with (home / "tenancy.lock").open("a") as lock:
        started, told = time.monotonic(), False
        while not _try_lock(lock, fcntl.LOCK_EX):
            if unless_running and running_url(home):
                yield None
                return
            waited = time.monotonic() - started
            if waited > WAIT_SECONDS:
                raise CoppiceError(f"Another process is still using {home} after {WAIT_SECONDS} s.")
            if waited > 3 and not told:
                tell(f"Waiting for another process that is starting or stopping the instance in {home}.")
                told = True
            time.sleep(0.1)
        yield lock.fileno()


def _try_lock(file: IO[str], mode: int) -> bool:
    try:
        fcntl.flock(file, mode | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True
