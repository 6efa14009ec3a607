"""Tells a worker about a job that was placed on it. The placement is in Postgres, so a lost wake-up is sent again."""

import logging

from django.db import transaction
from kombu.exceptions import OperationalError

from webapp.celery import app
from webapp.jobs.models import Job

logger = logging.getLogger(__name__)
SUPERVISE_TASK = "coppice.supervise"
WAITING = "Waiting for a worker"


def queue_of(queue: str, worker: str) -> str:
    """The job's devices are on one worker, so each worker has queues of its own."""
    return f"{queue}.{worker}"


def dispatch(job: Job) -> None:
    """Sends the wake-up once the transaction commits. Sending it twice is harmless."""
    arguments, queue = [job._meta.label_lower, job.pk, job.worker], queue_of(job.queue, job.worker)

    def send() -> None:
        try:
            app.send_task(SUPERVISE_TASK, arguments, queue=queue, retry=False)
        except OperationalError as error:
            logger.warning("The broker is down, so %s waits for the sweeper: %s", job, error)

    transaction.on_commit(send)
