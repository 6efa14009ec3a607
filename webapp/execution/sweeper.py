"""Finds jobs that nobody is looking after."""

import shutil
from datetime import timedelta

from django.db.models.functions import Now

from webapp.automation.webhooks import dispatcher
from webapp.environments.models import ConnectionTest
from webapp.execution.leftovers import remove_old_logs
from webapp.execution.recovery import restart_or_fail
from webapp.jobs.models import Job, Status, job_models
from webapp.jobs.transactions import bounded_transaction
from webapp.workers.models import Worker
from webapp.workers.scheduler import schedule

TESTS_KEPT = timedelta(days=1)
WORKERS_KEPT = timedelta(days=1)


def sweep() -> None:
    """Restarts or ends jobs whose lease has lapsed, places and wakes those that wait, and sets webhooks going."""
    for test in ConnectionTest.objects.filter(created_at__lt=Now() - TESTS_KEPT).only("id"):
        shutil.rmtree(test.folder, ignore_errors=True)
        test.delete()
    Worker.objects.filter(seen_at__lt=Now() - WORKERS_KEPT).delete()
    remove_old_logs()
    for model in job_models():
        while _end_one_lapsed(model):
            pass
    schedule()
    dispatcher.start_round()


@bounded_transaction()
def _end_one_lapsed(model: type[Job]) -> bool:
    lapsed = model._default_manager.filter(status=Status.RUNNING, lease_expires_at__lt=Now())
    if not (job := lapsed.select_for_update(skip_locked=True).first()):
        return False
    cause = f"Its worker {job.worker} stopped answering: it was killed, or lost its machine or the database."
    restart_or_fail(job, cause)
    return True
