"""Runs one job as a subprocess: holds its lease, watches its progress, passes on a stop, and cleans up."""

import contextlib
import logging
import math
import os
import signal
import subprocess
import threading
import time
from dataclasses import dataclass
from pathlib import Path

from django.db import Error as DatabaseError
from django.db import connection

from rollouts.errors import CoppiceError
from rollouts.runtime.processes import KILL_SECONDS, describe_exit
from webapp.execution.log_file import write_log
from webapp.execution.recovery import restart_or_fail, wind_down
from webapp.execution.secrets import redactor_of, send_secrets
from webapp.execution.sessions import kill_session
from webapp.execution.spawning import ForkedProcess, spawn
from webapp.execution.watchdog import Watchdog
from webapp.jobs.lease import Lease, LeaseLost
from webapp.jobs.models import Job, Status
from webapp.jobs.timing import LEASE
from webapp.monitoring import logs
from webapp.workers.models import Worker
from webapp.workers.release import release
from webapp.workers.scheduler import schedule_soon

logger = logging.getLogger(__name__)
POLL_SECONDS = 0.5
GRACE_SECONDS = 300
"""How long a job has to save a checkpoint once its worker is shutting down, or it has stalled."""
REQUESTED_GRACE_SECONDS = 3600
"""The same after a pause or a stop, when nothing else is waiting for the machine."""
SHUTDOWN_LAG_SECONDS = 5
"""How much later than its job a worker may act on a SIGTERM that both were sent, as by systemd."""
EXIT_INTERRUPTED = 75
LOG_TAIL_BYTES = 4000
LOG_CLOSE_SECONDS = 5

shutting_down = threading.Event()
"""Set when the worker is asked to end. Its runs then save a checkpoint and are queued again."""
hurried = threading.Event()
"""Set when it is asked again. Its runs are killed, and will go on from their last checkpoint."""


@dataclass(frozen=True)
class Ending:
    code: int = 1
    cause: str = ""
    """Why it ended abnormally, if it did."""
    is_final: bool = False
    """Whether another attempt would only end alike."""
    is_out_of_memory: bool = False


def supervise(model: type[Job], job_id: int, worker: str = "") -> None:
    lease = None if shutting_down.is_set() else Lease.take(model, job_id, worker)
    if lease is None:
        return
    schedule_soon()  # Jobs that wait for this one may now begin.
    job = model._default_manager.get(pk=job_id)
    with logs.about_job(job), contextlib.suppress(LeaseLost):
        try:
            ending = _run(lease, job)
        except OSError as error:
            ending = Ending(cause=f"The worker could not start the job: {error}", is_final=True)
        except LeaseLost:
            raise
        except CoppiceError as error:
            ending = Ending(cause=str(error), is_final=True)
        _record(lease, ending)


def _record(lease: Lease[Job], ending: Ending) -> None:
    """Keeps trying while the lease lasts, or a job that has done its work would be taken for dead."""
    deadline = time.monotonic() + LEASE.total_seconds()
    while time.monotonic() < deadline:
        try:
            with lease.writing() as job:
                return _conclude(job, ending)
        except DatabaseError as error:
            logger.warning("The end of a job could not be recorded: %s", error)
            connection.close()
            time.sleep(POLL_SECONDS)


def _conclude(job: Job, ending: Ending) -> None:
    if ending.code == 0:
        release(job, Status.SUCCEEDED)
    elif ending.is_final:
        release(job, Status.FAILED, error=job.error or ending.cause)
    elif ending.cause:
        restart_or_fail(job, ending.cause)
        if ending.is_out_of_memory and job.status == Status.FAILED:
            job.note_out_of_memory()
    else:
        wind_down(job)


def _run(lease: Lease[Job], job: Job) -> Ending:
    """Returns once all the job's processes are gone."""
    job.folder.mkdir(parents=True, exist_ok=True)
    log_path, secrets = job.folder / f"attempt-{lease.attempt}.log", job.secrets()
    log_path.touch()
    arguments = [lease.model._meta.label_lower, str(lease.job_id), str(lease.attempt)]
    redact, gpus = redactor_of(secrets), gpus_of(job)
    with contextlib.closing(Watchdog(job, redact)) as watchdog:
        reading, writing = os.pipe()
        lines = logs.job_lines(job, redact)
        scribe = threading.Thread(target=write_log, args=[reading, log_path, redact, lines], daemon=True)
        scribe.start()
        # The job watches its standard input, which closes however the supervisor dies.
        stdin, lifeline = os.pipe()
        with os.fdopen(lifeline, "wb", buffering=0) as to_job:
            with os.fdopen(stdin, "rb"), os.fdopen(writing, "wb"):
                process = spawn(arguments, gpus, stdin, writing, watchdog.descriptors)
            try:
                send_secrets(secrets, to_job)
                cause = _watch(lease, process, watchdog)
            finally:
                kill_session(process.pid)
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(KILL_SECONDS)
    scribe.join(LOG_CLOSE_SECONDS)
    code = -signal.SIGKILL if process.returncode is None else process.returncode
    # A job that has not yet begun to work is ended by SIGTERM itself.
    is_interrupted = code in (EXIT_INTERRUPTED, -signal.SIGTERM)
    if cause or hurried.is_set() or code == 0 or (is_interrupted and _was_asked_to_end(lease)):
        return Ending(code, cause)
    cause = f"{_describe_exit(code)}\n\n{_tail(log_path)}".strip()
    return Ending(code, cause, is_out_of_memory=code == -signal.SIGKILL)


def gpus_of(job: Job) -> str:
    """As `CUDA_VISIBLE_DEVICES` lists them."""
    gpus = Worker.objects.filter(name=job.worker).values_list("gpus", flat=True).first() or []
    return ",".join(str(gpu["index"]) for gpu in gpus if gpu["id"] in job.devices)


def _was_asked_to_end(lease: Lease[Job]) -> bool:
    began = time.monotonic()
    while not shutting_down.is_set():
        try:
            if lease.renew():
                return True
            if time.monotonic() - began > SHUTDOWN_LAG_SECONDS:
                return False
        except DatabaseError as error:
            connection.close()
            if time.monotonic() - began > LEASE.total_seconds():
                raise LeaseLost("The database was out of reach for a whole lease.") from error
        shutting_down.wait(POLL_SECONDS)
    return True


def _watch(lease: Lease[Job], process: subprocess.Popen[bytes] | ForkedProcess, watchdog: Watchdog) -> str:
    """Returns when the job has ended or is to be killed, with the cause if that is not in good order."""
    renewed, deadline, limit = time.monotonic(), math.inf, lease.model.deadline_seconds
    began, stall = renewed, ""
    while process.poll() is None and not hurried.is_set():
        requested = ""
        try:
            requested, renewed = lease.renew(), time.monotonic()
            stall = stall or watchdog.check(process.pid) or ""
        except DatabaseError as error:
            connection.close()
            if time.monotonic() - renewed > LEASE.total_seconds():
                raise LeaseLost("The database was out of reach for a whole lease.") from error
            logger.warning("The lease could not be renewed: %s", error)
        if limit and time.monotonic() - began > limit:
            raise CoppiceError(f"It had not finished after {limit:g} seconds, and was ended.")
        if time.monotonic() > deadline:
            return (
                stall or "It was asked to end, and was killed when it had not saved its checkpoint in time."
            )
        if requested or stall or shutting_down.is_set():
            if deadline == math.inf:
                process.terminate()
            is_patient = lease.model.saves_when_ended and not shutting_down.is_set()
            grace: float = REQUESTED_GRACE_SECONDS if is_patient else GRACE_SECONDS
            if stall:
                grace = min(GRACE_SECONDS, watchdog.patience or 0)
            deadline = min(deadline, time.monotonic() + grace)
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(POLL_SECONDS)
    return stall or watchdog.conclude(process.pid)


def _describe_exit(code: int) -> str:
    if code in (EXIT_INTERRUPTED, -signal.SIGTERM):
        return "Its process was interrupted (SIGTERM) from outside, as earlyoom does when memory runs low."
    return f"Its process {describe_exit(code)}."


def _tail(path: Path) -> str:
    with path.open("rb") as log:
        log.seek(max(0, path.stat().st_size - LOG_TAIL_BYTES))
        return log.read().decode(errors="replace")
