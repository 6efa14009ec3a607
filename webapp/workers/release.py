"""Ends a job's attempt, which frees its devices for others."""

from django.db import transaction
from django.utils import timezone

from webapp.errors import Conflict
from webapp.jobs.lease import J
from webapp.jobs.models import ENDED, Job, Status
from webapp.projects import audit
from webapp.workers.scheduler import schedule_soon


def release(job: Job, status: str, *, error: str = "", phase: str = "") -> None:
    """Ends a job's attempt. The caller holds the row's lock."""
    job.status, job.error, job.phase = status, error, phase
    job.requested, job.lease_expires_at = "", None
    job.ended_at = timezone.now() if status in ENDED else None
    job.worker = job.worker if status in ENDED else ""
    job.save(
        update_fields=["status", "error", "phase", "requested", "lease_expires_at", "ended_at", "worker"]
    )
    job.tidy_up()
    job.announce()
    schedule_soon()


@transaction.atomic
def stop_job(job: J, *, if_ended: str) -> J:
    """For a job with nothing to save. A running one is only asked to stop.

    `if_ended` is the refusal, and may name its `{status}`.
    """
    job = type(job)._default_manager.select_for_update().get(pk=job.pk)
    if job.has_ended:
        raise Conflict(if_ended.format(status=job.status))
    if job.status == Status.RUNNING:
        job.change(requested=Status.STOPPED)
    else:
        release(job, Status.STOPPED)
    return audit.note("stop", job)
