"""Stops a job that has no checkpoint to save. Runs have `stop_run`."""

from django.db import transaction

from webapp.errors import Conflict
from webapp.jobs.lease import J, release
from webapp.jobs.models import Status


@transaction.atomic
def stop_job(job: J, *, if_ended: str) -> J:
    """A running one is only asked to. `if_ended` is the refusal, which may name its `{status}`."""
    job = type(job)._default_manager.select_for_update().get(pk=job.pk)
    if job.has_ended:
        raise Conflict(if_ended.format(status=job.status))
    if job.status == Status.RUNNING:
        job.change(requested=Status.STOPPED)
    else:
        release(job, Status.STOPPED)
    return job
