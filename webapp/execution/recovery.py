"""What becomes of a job whose attempt has ended before its work did. The caller holds the job's row."""

from webapp.jobs.lease import release
from webapp.jobs.models import Job, Status
from webapp.runs.models import Run


def wind_down(job: Job) -> None:
    """For an attempt that was interrupted in good order, which never counts against the job."""
    if job.error:
        restart_or_fail(job, job.error)
    elif status := job.asked_for():
        release(job, status)
    else:
        release(job, job.status_after_shutdown, phase="Its worker shut down")


def restart_or_fail(job: Job, cause: str) -> None:
    """For an attempt that ended abnormally. Only runs restart: a run replaces its parts, and a user other jobs."""
    asked, cause = job.asked_for(), job.error or cause
    if job.error and asked != Status.QUEUED:  # It said why it failed, and would only fail so again.
        release(job, Status.FAILED, error=cause)
    elif asked == Status.STOPPED:
        release(job, Status.STOPPED)
    elif not isinstance(job, Run):
        release(job, Status.FAILED, error=cause)
    elif asked != Status.PAUSED and job.restarts >= job.config["max_restarts"]:
        release(job, Status.FAILED, error=_given_up(job, cause))
    else:
        job.restarts += 1
        job.save(update_fields=["restarts"])
        job.add_notice(f"Attempt {job.attempt} ended at step {job.step}. {cause.splitlines()[0]}")
        release(job, asked or Status.QUEUED)


def _given_up(run: Run, cause: str) -> str:
    first, newline, rest = cause.partition("\n")
    if not run.restarts:
        return cause
    times = "once" if run.restarts == 1 else f"{run.restarts} times"
    return f"{first} It had been restarted {times} without reaching a new checkpoint.{newline}{rest}"
