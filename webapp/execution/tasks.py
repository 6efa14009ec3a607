"""The worker's side of Celery. It runs a pool of threads, since each task only watches a subprocess."""

from typing import Any

from celery.signals import worker_shutting_down
from django.apps import apps
from django.db import connection

from webapp.celery import app
from webapp.execution import supervisor
from webapp.jobs.dispatch import SUPERVISE_TASK


@app.task(name=SUPERVISE_TASK)
def supervise(model: str, job_id: int, worker: str) -> None:
    try:
        supervisor.supervise(apps.get_model(model), job_id, worker)
    finally:
        connection.close()


@worker_shutting_down.connect
def _interrupt_jobs(**_: Any) -> None:
    supervisor.shutting_down.set()
