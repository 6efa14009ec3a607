"""A process that has imported torch, and forks jobs from itself: `python -m webapp.execution.fork_server`.

Its standard input is a socket to its worker. A request there has the job's arguments and descriptors, and a socket of
its own for two answers: the job's process id, and later its exit code.
"""

import gc
import importlib
import json
import os
import select
import signal
import socket
import sys
import threading
from contextlib import suppress
from typing import NoReturn

import django

from webapp.execution import child, heartbeat

READY = b"."
REAP_SECONDS = 0.05
REQUEST_BYTES, REQUEST_DESCRIPTORS = 4096, 5


def main() -> None:
    # A service manager may signal every process. This one stays to report how the jobs end.
    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_IGN)
    loaded = threading.Event()
    (guard := threading.Thread(target=_end_if_abandoned, args=[loaded], daemon=True)).start()
    _preload()
    loaded.set()
    guard.join()
    if threading.active_count() == 1:  # A plugin's thread would be missing in the forks.
        _serve(socket.socket(fileno=os.dup(0)))


def _end_if_abandoned(loaded: threading.Event) -> None:
    """Nothing is sent before it is ready, so until then the socket is readable only once it has closed."""
    while not loaded.is_set():
        if select.select([0], [], [], REAP_SECONDS)[0]:
            os._exit(0)


def _preload() -> None:
    gc.disable()
    os.environ.setdefault("DJANGO_SETTINGS_MODULE", "webapp.settings")
    django.setup()
    importlib.import_module("webapp.execution.kinds.run")
    gc.freeze()  # Or the collector would write to every shared page.
    gc.enable()


def _serve(worker: socket.socket) -> None:
    jobs: dict[int, socket.socket] = {}
    listening = [worker]
    worker.sendall(READY)
    while listening or jobs:
        if select.select(listening, [], [], REAP_SECONDS if jobs else None)[0]:
            request = b""
            with suppress(ConnectionError):
                request, descriptors, _, _ = socket.recv_fds(worker, REQUEST_BYTES, REQUEST_DESCRIPTORS)
            if not request:
                listening = []
                continue
            answers = socket.socket(fileno=descriptors.pop())
            try:
                pid = os.fork()
            except OSError:  # The worker then starts that job afresh, and the others go on.
                answers.close()
            else:
                if not pid:
                    for each in (worker, *jobs.values()):
                        each.close()
                    _become_job(json.loads(request), answers, *descriptors)
                jobs[pid] = answers
            for descriptor in descriptors:
                os.close(descriptor)
        for pid in list(jobs):
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                with jobs.pop(pid) as answers, suppress(OSError):
                    answers.sendall(json.dumps({"code": os.waitstatus_to_exitcode(status)}).encode())


def _become_job(
    arguments: list[str], answers: socket.socket, stdin: int, output: int, *watchdog: int
) -> NoReturn:
    try:
        os.setsid()
        signal.signal(signal.SIGINT, signal.default_int_handler)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        for source, target in ((stdin, 0), (output, 1), (output, 2)):
            os.dup2(source, target)
        os.close(stdin)
        os.close(output)
        os.environ[heartbeat.VARIABLE] = " ".join(map(str, watchdog))
        sys.argv[1:] = arguments
        _look_new()
        with answers:
            answers.sendall(json.dumps({"pid": os.getpid()}).encode())
        child.run()
    finally:
        os._exit(1)


def _look_new() -> None:
    """To `ps`, and to whatever draws random numbers without a seed."""
    os.environ["SPT_NOENV"] = "1"  # Orphans are found by their environment, which a title must not overwrite.
    import numpy as np
    import setproctitle
    import torch

    setproctitle.setproctitle(" ".join(["python", child.__name__, *sys.argv[1:]]))
    np.random.seed()
    torch.default_generator.seed()


if __name__ == "__main__":
    main()
    os._exit(0)
