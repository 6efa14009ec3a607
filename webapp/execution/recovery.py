"""What becomes of a job whose attempt has ended before its work did. The caller holds the job's row."""

from webapp.jobs.models import Job, Status
from webapp.workers.release import release


def wind_down(job: Job) -> None:
    """For an attempt that was interrupted in good order, which never counts against the job."""
    if job.error:
        restart_or_fail(job, job.error)
    elif status := job.asked_for():
        release(job, status)
    else:
        release(job, job.status_after_shutdown, phase="Its worker shut down")


def restart_or_fail(job: Job, cause: str) -> None:
    """For an attempt that ended abnormally."""
    asked, cause = job.asked_for(), job.error or cause
    if job.error and asked != Status.QUEUED:  # It said why it failed, and would only fail so again.
        release(job, Status.FAILED, error=cause)
    elif asked == Status.STOPPED:
        release(job, Status.STOPPED)
    elif (error := job.refuse_restart(cause)) is not None:
        release(job, Status.FAILED, error=error)
    else:
        job.note_restart(cause)
        release(job, asked or Status.QUEUED)
