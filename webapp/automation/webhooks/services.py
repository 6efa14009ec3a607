"""What users do to webhooks, for pages and the API alike. Nothing here sends anything."""

from collections.abc import Sequence
from typing import Any

from django.db import transaction
from django.db.models.functions import Now
from django.utils import timezone

from rollouts.errors import InvalidInput
from webapp.accounts.models import Project, User
from webapp.automation.models import Delivery, Topic, Webhook
from webapp.automation.webhooks.hosts import allowed_url
from webapp.automation.webhooks.messages import trial_message
from webapp.automation.webhooks.sending import turn_off
from webapp.automation.webhooks.signing import new_secret
from webapp.environments.encryption import encrypt
from webapp.errors import Conflict, checked_name
from webapp.projects import audit
from webapp.projects.code import require_code_permission
from webapp.projects.models import Role
from webapp.projects.services import usual_project

MAX_WEBHOOKS = 20
URL = {"url": "A URL"}


def create_webhook(
    *,
    name: str,
    url: str,
    user: User,
    events: Sequence[str] = Topic.values,
    project: Project | None = None,
    enabled: bool = True,
) -> tuple[Webhook, str]:
    """The webhook and its secret, which nobody is shown again."""
    project = _owned(project, user)
    require_code_permission(user, URL)
    if Webhook.objects.filter(project=project).count() >= MAX_WEBHOOKS:
        raise InvalidInput({"url": f"A project has at most {MAX_WEBHOOKS} webhooks. Delete one first."})
    secret = new_secret()
    webhook = Webhook.objects.create(
        **_checked({"name": name, "url": url, "events": events, "project": project}),
        sealed_secret=encrypt(secret),
        enabled_at=timezone.now() if enabled else None,
        created_by=user,
    )
    return audit.note("create", webhook), secret


@transaction.atomic
def change_webhook(webhook: Webhook, *, user: User, enabled: bool | None = None, **fields: Any) -> Webhook:
    if "project" in fields:
        fields["project"] = _owned(fields["project"], user)
        if fields["project"] not in (None, webhook.project):
            webhook.deliveries.all().delete()  # They tell of runs that its new owners may not see.
    if fields.get("url", webhook.url) != webhook.url:
        require_code_permission(user, URL)
    row = Webhook.objects.filter(pk=webhook.pk)
    before = row.values().get()
    row.update(**_checked(fields))
    if enabled:
        row.filter(enabled_at=None).update(enabled_at=timezone.now())
    elif enabled is not None:
        turn_off(webhook)
    return audit.note("change", row.get()) if row.values().get() != before else row.get()


@transaction.atomic
def delete_webhook(webhook: Webhook) -> None:
    audit.note("delete", webhook).delete()


def _owned(project: Project | None, user: User) -> Project | None:
    """Only an administrator's webhook is told of every project."""
    return project if project or user.is_superuser else usual_project(user, Role.OWNER)


def _checked(fields: dict[str, Any]) -> dict[str, Any]:
    checks = {"name": checked_name, "url": _checked_url, "events": _checked_events}
    checked, problems = dict(fields), {}
    for name in fields.keys() & checks.keys():
        try:
            checked[name] = checks[name](fields[name])
        except InvalidInput as error:
            problems.update(error.problems)
    if problems:
        raise InvalidInput(problems)
    return checked


def _checked_url(url: str) -> str:
    allowed_url(url := url.strip())
    return url


def _checked_events(events: Sequence[str]) -> list[str]:
    if not events or not set(events) <= set(Topic.values):
        raise InvalidInput({"events": f"Choose one or more of {', '.join(Topic.values)}."})
    return [topic for topic in Topic.values if topic in events]


def replace_secret(webhook: Webhook) -> str:
    secret = new_secret()
    Webhook.objects.filter(pk=webhook.pk).update(sealed_secret=encrypt(secret))
    audit.note("secret", webhook)
    return secret


def send_test(webhook: Webhook) -> Delivery:
    """Queues a message that is tried once, even while the webhook is off."""
    allowed_url(webhook.url)
    delivery = trial_message(webhook).to(webhook, tries=1)
    delivery.save()
    audit.note("test", webhook)
    delivery.refresh_from_db()
    return delivery


def send_again(delivery: Delivery) -> Delivery:
    """Queues one more attempt, with the same id and body."""
    allowed_url(delivery.webhook.url)
    settled = Delivery.objects.filter(pk=delivery.pk).exclude(status=Delivery.Status.PENDING)
    if not settled.update(status=Delivery.Status.PENDING, tries_left=1, next_attempt_at=Now()):
        raise Conflict("This delivery is still pending.")
    delivery.refresh_from_db()
    return audit.note("resend", delivery)
