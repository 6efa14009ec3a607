"""A small process that stops whatever a killed `coppice up` had started.

It reads lines of `PID SECONDS` from a pipe, which closes however `coppice up` ends.
"""

import contextlib
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

from rollouts.runtime.processes import stop_tree

OWN_EXIT_SECONDS = 60


class Guard:
    def __init__(self, home: Path, process: subprocess.Popen[bytes]) -> None:
        self.home, self._process = home, process

    def watch(self, pid: int, grace_seconds: float) -> None:
        with contextlib.suppress(BrokenPipeError):
            if pipe := self._process.stdin:
                pipe.write(f"{pid} {grace_seconds}\n".encode())


@contextlib.contextmanager
def guarded(home: Path, home_lock: int | None) -> Iterator[Guard]:
    """The guard keeps the home's lock, so that a new start waits until it has cleared up."""
    (home / "logs").mkdir(mode=0o700, exist_ok=True)
    with (home / "logs" / "guard.log").open("wb") as log:
        process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__, str(home)],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=log,
            stderr=log,
            pass_fds=[] if home_lock is None else [home_lock],
            start_new_session=True,
        )
    try:
        yield Guard(home, process)
    finally:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.communicate(timeout=OWN_EXIT_SECONDS)


def main(home: Path) -> None:
    watched = []
    for line in sys.stdin:
        pid, grace_seconds = line.split()
        with contextlib.suppress(psutil.NoSuchProcess):
            watched.append((psutil.Process(int(pid)), float(grace_seconds)))  # Which notices a reused pid.
    for process, grace in reversed(watched):
        stop_tree(process, grace)

    from webapp.local.services import stop_left_overs

    stop_left_overs(home)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
