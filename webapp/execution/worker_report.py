"""A worker's report on itself, every few seconds. Each report is also a round of the sweeper."""

import logging
import socket
import time
from collections.abc import Sequence
from typing import Any

from django.db import connection
from django.db.models.functions import Now

from rollouts.engines.vllm.install import vllm_python
from webapp.broker import broker_is_up
from webapp.execution.supervisor import shutting_down
from webapp.execution.sweeper import sweep
from webapp.jobs.models import Status, job_models
from webapp.jobs.timing import LEASE
from webapp.workers import hardware
from webapp.workers.models import Worker

logger = logging.getLogger(__name__)
REPORT_SECONDS = min(5, LEASE.total_seconds() / 6)


def announce(name: str, queues: Sequence[str]) -> Worker:
    fields: dict[str, Any] = {
        "host": socket.gethostname(),
        "queues": list(queues),
        "cpu_slots": hardware.cpu_slots(),
        "has_vllm": vllm_python() is not None,
        "accepting": not shutting_down.is_set() and broker_is_up(),  # Or it would never hear of its jobs.
        "seen_at": Now(),
        **hardware.machine_load(),
    }
    if (gpus := hardware.gpus()) is not None:  # A driver that is slow to answer has lost no card.
        fields["gpus"] = gpus
    Worker.objects.update_or_create(name=name, defaults=fields)
    return Worker.objects.get(name=name)


def give_up_leases(name: str) -> None:
    """For a worker that starts: the jobs that bear its name died with its last life, and need not wait to lapse."""
    for model in job_models():
        model._default_manager.filter(status=Status.RUNNING, worker=name).update(lease_expires_at=Now())


def keep_reporting(name: str, queues: Sequence[str]) -> None:
    while True:
        try:
            announce(name, queues)
            sweep()
        except Exception:  # Whatever went wrong, a worker that fell silent would never get work again.
            logger.exception("The worker could not report")
            connection.close()
        if shutting_down.is_set():
            time.sleep(REPORT_SECONDS)
        else:
            shutting_down.wait(REPORT_SECONDS)
