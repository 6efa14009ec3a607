"""What users do to webhooks, for pages and the API alike. Nothing here sends anything."""

from collections.abc import Sequence
from typing import Any

from django.db import transaction
from django.db.models import Q, QuerySet
from django.db.models.functions import Now
from django.utils import timezone

from rollouts.errors import InvalidInput
from webapp.accounts.models import Project, User
from webapp.automation.models import Delivery, Topic, Webhook, give_up
from webapp.automation.webhooks.hosts import allowed_url
from webapp.automation.webhooks.messages import trial_message
from webapp.automation.webhooks.signing import new_secret
from webapp.environments.encryption import encrypt
from webapp.errors import Conflict, checked_name
from webapp.pages.edits import lock
from webapp.projects import audit
from webapp.projects.code import require_code_permission
from webapp.projects.models import Role
from webapp.projects.scope import current_visit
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
    _check_room(project, "url")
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
    lock(webhook)
    before = _settings(webhook)
    if "project" in fields and (project := _owned(fields.pop("project"), user)) != webhook.project:
        _move(webhook, project)
    if fields.get("url", webhook.url).strip() != webhook.url:
        require_code_permission(user, URL)
        fields["url_set_by"] = user
        give_up(webhook.deliveries.exclude(pk__in=readable(webhook.deliveries.all())))
    row = Webhook.objects.filter(pk=webhook.pk)
    row.update(**_checked(fields))
    switched = ""
    if enabled is not None and enabled != webhook.enabled:
        switched = "Turned on." if enabled else "Turned off."
        if enabled:
            row.update(enabled_at=timezone.now(), off_reason="")
        else:
            webhook.turn_off()
    after = row.get()
    if detail := f"{audit.changes(before, _settings(after), hidden=['url'])} {switched}".strip():
        audit.note("change", after, detail)
    return after


def _settings(webhook: Webhook) -> dict[str, Any]:
    return {"name": webhook.name, "url": webhook.url, "events": webhook.events}


def _move(webhook: Webhook, project: Project | None) -> None:
    """Its log and its pending messages are kept, for those who may see the runs that they tell of."""
    _check_room(project, "project")
    # Each project's log has an entry, which does not name the other: its owners may not know of that one.
    audit.note("change", webhook, "Moved to another project." if project else "Moved to cover every project.")
    arrival = "Moved from another project." if webhook.project else "Moved from covering every project."
    webhook.deliveries.filter(earlier_project=None).update(earlier_project=webhook.project_id or 0)
    webhook.deliveries.filter(earlier_project=project.pk if project else 0).update(earlier_project=None)
    webhook.project = project
    webhook.save(update_fields=["project"])
    audit.note("change", webhook, arrival)


def readable(deliveries: QuerySet[Delivery]) -> QuerySet[Delivery]:
    """Less those from before a move, unless the user owns the earlier project too."""
    visit = current_visit()
    if visit is None or visit.is_administrator:
        return deliveries
    return deliveries.filter(Q(earlier_project=None) | Q(earlier_project__in=visit.projects(Role.OWNER)))


def _check_room(project: Project | None, field: str) -> None:
    if Webhook.objects.filter(project=project).count() >= MAX_WEBHOOKS:
        raise InvalidInput({field: f"A project has at most {MAX_WEBHOOKS} webhooks. Delete one first."})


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
        raise Conflict("This delivery is still pending. Wait for its next attempt.")
    delivery.refresh_from_db()
    return audit.note("resend", delivery)
