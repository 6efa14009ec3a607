"""`coppice worker`: offers this machine's devices to an instance, until SIGINT or SIGTERM.

Whatever imports a model is imported late, because settings can load only once the home is known.
"""

import logging
import os
import re
import signal
import socket
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from django.conf import settings
from django.db import Error as DatabaseError
from django.db import connection
from filelock import FileLock, Timeout

from rollouts.errors import CoppiceError
from webapp.jobs.needs import QUEUES
from webapp.local.database import pending_migrations, set_up_django
from webapp.local.interrupts import ECHO_SECONDS
from webapp.local.orphans import end_orphans, mark_of
from webapp.local.programs import provide_bubblewrap
from webapp.local.services import recorded_services
from webapp.local.terminal import say
from webapp.workers.hardware import cpu_slots

logger = logging.getLogger(__name__)
DATABASE_SECONDS = 300
SPARE_THREADS = 4
"""For wake-ups that come twice, and for jobs that have given their devices back but not yet their thread."""


def work(home: Path, name: str | None, queues: str) -> None:
    name, served = _checked_name(name), _checked_queues(queues)
    cpu_slots()
    (home / "workers").mkdir(exist_ok=True)
    lock = home / "workers" / f"{name}.lock"
    try:
        with FileLock(lock, timeout=1):
            end_orphans(
                lock, grace_seconds=0
            )  # A job that was frozen when its worker died still holds a GPU.
            os.environ.update(mark_of(lock))
            _connect(home)
            provide_bubblewrap()
            _serve(name, served)
    except Timeout:
        raise CoppiceError(
            f"A worker named '{name}' is running already. Give this one another --name."
        ) from None


def _checked_name(name: str | None) -> str:
    if name is not None and not re.fullmatch(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,99}", name):
        raise CoppiceError(
            f"--name takes up to 100 letters, digits, dots, dashes and underscores, not '{name}'."
        )
    return name or re.sub(r"[^A-Za-z0-9_.-]", "-", socket.gethostname())[:100]


def _checked_queues(queues: str) -> list[str]:
    served = [queue.strip() for queue in queues.split(",")]
    if unknown := [queue for queue in served if queue not in QUEUES]:
        raise CoppiceError(f"--queues takes any of {', '.join(QUEUES)}, not '{unknown[0]}'.")
    return [queue for queue in QUEUES if queue in served]


def _connect(home: Path) -> None:
    """Waits for `coppice up` to have prepared the database, so that machines may start in any order."""
    services = recorded_services(home)
    if not (services and services.database_url and services.redis_url):
        raise CoppiceError(
            f"No instance has run in {home}. Set COPPICE_HOME to the folder of your `coppice up`, and on "
            "another machine also DATABASE_URL and REDIS_URL."
        )
    set_up_django(home, services)
    from webapp.workers.home import check_home, is_home_marked

    deadline, told = time.monotonic() + DATABASE_SECONDS, ""
    while True:
        try:
            if not pending_migrations() and is_home_marked():
                return check_home()
            obstacle = "`coppice up` of this version has not prepared it yet"
        except DatabaseError as error:
            connection.close()
            obstacle = str(error).strip().partition("\n")[0]
        if time.monotonic() > deadline:
            raise CoppiceError(f"The database was not ready after {DATABASE_SECONDS} s: {obstacle}")
        if obstacle != told:
            _tell(f"Waiting for the database: {(told := obstacle)}")
        time.sleep(1)


def _tell(text: str, style: str = "") -> None:
    if settings.LOG_FORMAT == "json":
        logger.warning(text)
    else:
        say(text, style)


def _serve(name: str, queues: Sequence[str]) -> None:
    from celery import platforms
    from celery.signals import worker_shutting_down

    from webapp.celery import app
    from webapp.execution.spawning import start_fork_server, stop_fork_server
    from webapp.execution.worker_report import announce, give_up_leases, keep_reporting
    from webapp.jobs.dispatch import queue_of
    from webapp.workers.models import Worker

    start_fork_server()
    give_up_leases(name)
    worker = announce(name, queues)
    offered = [
        *(gpu["name"] for gpu in worker.gpus),
        f"{worker.cpu_slots} CPU slots",
        *["vLLM"] * worker.has_vllm,
    ]
    _tell(f"Worker {name} serves {', '.join(queues)} with {', '.join(offered)}. Ctrl-C stops it.", "bold")
    threading.Thread(target=keep_reporting, args=[name, queues], daemon=True).start()
    threads = sum(map(len, worker.machine().devices.values())) + SPARE_THREADS
    worker_shutting_down.connect(_hurry_at_next_signal)
    os.environ["CELERY_SKIP_CHECKS"] = "1"  # Django's checks would import every view.
    # Celery's title would overwrite the environment, by which orphans are found.
    platforms._setproctitle = None  # type: ignore[attr-defined]
    try:
        app.worker_main(
            [
                *("--quiet", "worker", "--pool=threads", "--loglevel=WARNING", f"--concurrency={threads}"),
                *(
                    f"--queues={','.join(queue_of(queue, name) for queue in queues)}",
                    f"--hostname=coppice@{name}",
                ),
                *("--without-gossip", "--without-mingle", "--without-heartbeat"),
            ]
        )
    finally:
        stop_fork_server()
        connection.close()
        with suppress(DatabaseError):
            Worker.objects.filter(name=name).update(accepting=False)


def _hurry_at_next_signal(**_: object) -> None:
    """Celery calls this from its handler of the first signal, and would itself wait for the jobs after any number."""
    from webapp.execution.supervisor import hurried

    first = time.monotonic()

    def hurry(*_: object) -> None:
        if time.monotonic() - first > ECHO_SECONDS:
            hurried.set()

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, hurry)
