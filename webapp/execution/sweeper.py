"""Finds jobs that nobody is looking after."""

import shutil
from datetime import timedelta
from typing import Any

from django.db.models.functions import Now

from webapp.automation.webhooks import dispatcher
from webapp.execution.recovery import restart_or_fail
from webapp.housekeeping import purging
from webapp.jobs.models import ENDED, Job, Status, job_models
from webapp.jobs.transactions import bounded_transaction
from webapp.workers.models import Worker
from webapp.workers.scheduler import schedule

WORKERS_KEPT = timedelta(days=1)


def sweep() -> None:
    """Restarts or ends jobs whose lease has lapsed, places those that wait, and starts webhooks and purging."""
    Worker.objects.filter(seen_at__lt=Now() - WORKERS_KEPT).delete()
    for model in job_models():
        remove_old(model)
        while _end_one_lapsed(model):
            pass
    schedule()
    dispatcher.start_round()
    purging.start()


def remove_old(model: type[Any]) -> None:
    jobs = model._default_manager
    if model.record_kept:
        for job in jobs.filter(created_at__lt=Now() - model.record_kept).only("id"):
            shutil.rmtree(job.folder, ignore_errors=True)
            job.delete()
    if model.logs_kept:
        # It goes by the folders that are left, so its cost does not grow with the jobs that there have been.
        left = {int(path.name): path for path in model(pk=0).folder.parent.glob("*") if path.name.isdecimal()}
        old = jobs.filter(pk__in=left, status__in=ENDED, ended_at__lt=Now() - model.logs_kept)
        for job_id in old.values_list("pk", flat=True):
            shutil.rmtree(left[job_id], ignore_errors=True)


@bounded_transaction()
def _end_one_lapsed(model: type[Job]) -> bool:
    lapsed = model._default_manager.filter(status=Status.RUNNING, lease_expires_at__lt=Now())
    if not (job := lapsed.select_for_update(skip_locked=True).first()):
        return False
    cause = f"Its worker {job.worker} stopped answering: it was killed, or lost its machine or the database."
    restart_or_fail(job, cause)
    return True
