"""Loads the user's code once, since OpenEnv takes seconds to import, then forks twice for each rollout.

The first fork is a supervisor, which holds the rollout's lifeline. The second holds its session and answers in
lines of JSON. When the collector lets go of the lifeline, the supervisor has the session closed, kills whatever
it left running, and exits, which tells the collector that nothing is left.
"""

import contextlib
import os
import resource
import select
import shutil
import signal
import socket
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from rollouts.providers.openenv.harness.guest.host import Host
from rollouts.sandbox.launcher import PR_SET_CHILD_SUBREAPER, descendants, prctl
from rollouts.sandbox.server import Channel, load_module

CLOSE_SECONDS = 10
ORIGIN_VARIABLE = "COPPICE_GATEWAY_ORIGIN"


def main() -> None:
    # Agents can write to the working folder, so nothing more may be imported from it.
    sys.path[:] = [path for path in sys.path if path not in ("", str(Path.cwd()))]
    control = socket.socket(fileno=int(sys.argv[1]))
    control.set_inheritable(False)
    hosts = []

    def load(code: str, memory_mb: int, options: dict[str, Any]) -> dict[str, Any]:
        if sys.platform == "linux":
            resource.setrlimit(resource.RLIMIT_DATA, (memory_mb * 2**20,) * 2)
        hosts.append(Host(load_module(code), **options))
        return {"hooks": hosts[0].describe(), "origin": os.environ.get(ORIGIN_VARIABLE)}

    with contextlib.closing(Channel(control)) as channel:
        channel.answer(load, channel.receive())
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps the supervisors.
    while descriptors := socket.recv_fds(control, 1, 2)[1]:
        for descriptor in descriptors:
            os.set_inheritable(descriptor, False)
        if os.fork() == 0:
            control.close()
            _then_exit(_keep, hosts[0], *descriptors)
        for descriptor in descriptors:
            os.close(descriptor)


def _keep(host: Host, talk: int, lifeline: int) -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    prctl(PR_SET_CHILD_SUBREAPER, 1)  # A daemon that an agent starts then stays our descendant.
    folder = Path(tempfile.mkdtemp(prefix="rollout-", dir=Path.cwd()))
    alive, held_until_it_exits = os.pipe()
    if (child := os.fork()) == 0:
        os.close(lifeline)
        _then_exit(_serve, host, talk, folder)
    os.close(held_until_it_exits)
    os.close(talk)
    select.select([lifeline, alive], [], [])
    os.kill(child, signal.SIGTERM)
    select.select([alive], [], [], CLOSE_SECONDS)
    with contextlib.suppress(OSError):
        os.killpg(child, signal.SIGKILL)
    while survivors := descendants():
        for pid in survivors:
            with contextlib.suppress(OSError):
                os.kill(pid, signal.SIGKILL)
    shutil.rmtree(folder, ignore_errors=True)


def _serve(host: Host, talk: int, folder: Path) -> None:
    os.setsid()
    for name, variable in (("home", "HOME"), ("tmp", "TMPDIR"), ("work", "PWD")):
        (folder / name).mkdir()
        os.environ[variable] = str(folder / name)
    os.chdir(folder / "work")
    tempfile.tempdir = None
    if numpy_random := sys.modules.get("numpy.random"):
        numpy_random.seed()  # Unlike `random`, it would repeat the same numbers in every fork.
    channel = Channel(socket.socket(fileno=talk))
    session_holder = os.getpid()

    def ask(question: Any) -> Any:
        channel.answer(lambda: question)
        return channel.receive()["answer"]

    def finish(*_: object) -> NoReturn:
        signal.signal(signal.SIGTERM, lambda *_: None)
        if os.getpid() != session_holder:  # A fork that the user's code made, and is now ending.
            os._exit(128 + signal.SIGTERM)
        _then_exit(host.close)

    host.ask = ask
    signal.signal(signal.SIGTERM, finish)
    try:
        channel.serve(host)
    finally:
        finish()


def _then_exit(function: Callable[..., object], *arguments: Any) -> NoReturn:
    try:
        function(*arguments)
    finally:
        os._exit(0)


if __name__ == "__main__":
    main()
