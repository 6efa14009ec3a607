"""The subprocess of one attempt: `python -m webapp.execution.child MODEL ID ATTEMPT`."""

import contextlib
import os
import select
import sys
import threading
import traceback
from typing import Any, NoReturn

import django

from webapp.execution import heartbeat, kinds
from webapp.execution.sessions import kill_session, mark_descendants

CHECKS_A_LEASE = 6


def main(model: str, job_id: str, attempt: str) -> int:
    mark_descendants()
    heartbeat.start()
    os.environ.setdefault("DJANGO_SETTINGS_MODULE", "webapp.settings")
    django.setup()
    from django.apps import apps

    from webapp.execution.moved_home import follow_moves
    from webapp.execution.secrets import receive_secrets, redactor_of
    from webapp.execution.supervisor import EXIT_INTERRUPTED
    from webapp.jobs.lease import Lease, LeaseLost
    from webapp.jobs.transactions import OUTAGES

    secrets = receive_secrets(sys.stdin.buffer)
    lease = Lease(apps.get_model(model), int(job_id), int(attempt))
    threading.Thread(target=_end_when_abandoned, args=[lease], daemon=True).start()
    try:
        follow_moves()
        return 0 if kinds.module_of(lease.model).perform(lease, secrets) else EXIT_INTERRUPTED
    except Exception as error:
        traceback.print_exc()
        # An error on record means that the job fails, where an outage should only restart it.
        if not isinstance(first_cause(error), OUTAGES):
            with contextlib.suppress(LeaseLost), lease.writing() as job:
                job.change(error=job.error or redactor_of(secrets)(describe_failure(error)))
        return 1


def first_cause(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


def describe_failure(error: BaseException) -> str:
    """The cause on the first line. Errors that were not raised on purpose bring their traceback."""
    from rollouts.errors import CoppiceError

    error = first_cause(error)
    if isinstance(error, CoppiceError):
        return str(error)
    return f"{type(error).__name__}: {error}\n\n{''.join(traceback.format_exception(error))}"


def _end_when_abandoned(lease: Any) -> None:
    from django.db import Error, connection

    from webapp.jobs.timing import LEASE

    # The supervisor writes nothing more, so the pipe is readable only once it has closed.
    while not select.select([sys.stdin], [], [], LEASE.total_seconds() / CHECKS_A_LEASE)[0]:
        try:
            if not lease.is_held():
                break
        except Error:
            connection.close()  # The supervisor decides when the database has been away too long.
    kill_session(os.getpid())


def run() -> NoReturn:
    code = 1
    try:
        code = main(*sys.argv[1:])
    except BaseException:
        traceback.print_exc()
    finally:
        # Python's own exit would wait for threads, such as a download that is no longer wanted.
        os._exit(code)


if __name__ == "__main__":
    run()
