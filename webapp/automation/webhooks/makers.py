"""A webhook sends to whoever chose its URL, so it stops when they may no longer see its runs."""

from typing import Any

from django.db.models import Q, QuerySet

from webapp.accounts.models import User
from webapp.automation.models import Webhook
from webapp.projects import audit


def webhooks_of(user: User) -> QuerySet[Webhook]:
    return Webhook.objects.filter(Q(created_by=user) | Q(url_set_by=user))


def stop_webhooks(user: User, project_id: int | None = None, **_: Any) -> None:
    """The receiver of `access_reduced`."""
    lost = webhooks_of(user).exclude(enabled_at=None)
    if user.is_active and user.is_superuser:
        return
    if project_id:
        lost, fate = lost.filter(project=project_id), "is no longer in the project"
    elif user.is_active:
        lost, fate = (
            lost.exclude(project__in=user.memberships.values("project")),
            "is no longer an administrator",
        )
    else:
        fate = "was deactivated"
    for webhook in lost:
        reason = f"{user}, who {'made it' if webhook.created_by_id == user.pk else 'set its URL'}, {fate}."
        webhook.turn_off(reason)
        audit.note("change", webhook, f"Turned off: {reason}")
