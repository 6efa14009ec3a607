"""Starts and stops endpoints."""

from django.db import transaction

from rollouts.errors import InvalidInput
from webapp.accounts.models import User
from webapp.jobs.dispatch import WAITING
from webapp.jobs.models import ACTIVE
from webapp.projects import audit
from webapp.runs.models import Checkpoint
from webapp.serving.models import Endpoint
from webapp.workers.release import stop_job
from webapp.workers.scheduler import schedule_soon

IDLE_MINUTES = 30
MAX_IDLE_MINUTES = 365 * 24 * 60


@transaction.atomic
def serve(checkpoint: Checkpoint, *, user: User, idle_minutes: int | None = IDLE_MINUTES) -> Endpoint:
    """The checkpoint's endpoint. If it has one already, that one takes the new `idle_minutes`."""
    if idle_minutes is not None and not 1 <= idle_minutes <= MAX_IDLE_MINUTES:
        raise InvalidInput({"idle_minutes": f"It must be from 1 to {MAX_IDLE_MINUTES}, or null."})
    checkpoint.hold()  # Nobody could see, or stop, the endpoint of one that had just been deleted.
    endpoint, is_new = Endpoint.objects.filter(status__in=ACTIVE).update_or_create(
        checkpoint=checkpoint,
        requested="",
        defaults={"idle_minutes": idle_minutes},
        create_defaults={"idle_minutes": idle_minutes, "created_by": user, "phase": WAITING},
    )
    if is_new:
        audit.note("create", endpoint)
    else:
        audit.note("change", endpoint, f"Idle minutes: {idle_minutes or 'no limit'}.")
    schedule_soon()
    return endpoint


def stop_endpoint(endpoint: Endpoint) -> Endpoint:
    return stop_job(endpoint, if_ended="An endpoint whose status is '{status}' cannot be stopped.")
