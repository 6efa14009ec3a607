"""Writes the audit log. Each service notes what it has done, and the admin's own history is copied."""

from datetime import datetime
from typing import Any, TypeVar

from django.contrib.admin.models import ADDITION, CHANGE, DELETION, LogEntry
from django.db.models import Model

from webapp.projects.models import AuditEntry
from webapp.projects.ownership import project_id_of
from webapp.projects.scope import Visit, current_visit

M = TypeVar("M", bound=Model)
ADMIN_ACTIONS = {ADDITION: "create", CHANGE: "change", DELETION: "delete"}


def note(action: str, record: M, detail: str = "") -> M:
    """Logs what the request's user has done to `record`. Outside a request there is nobody to name."""
    if (visit := current_visit()) and visit.user:
        _write(visit, action, type(record), record.pk, str(record), project_id_of(record), detail)
    return record


def _write(
    visit: Visit, action: str, model: type[Model], pk: Any, name: str, project_id: int | None, detail: str
) -> None:
    AuditEntry.objects.create(
        project_id=project_id,
        user=visit.user,
        username=str(visit.user),
        action=action,
        record_type=str(model._meta.verbose_name).lower().replace(" ", "_"),
        record_id=pk,
        record_name=name,
        detail=detail,
        via=visit.via,
    )


def copy_admin_history(visit: Visit, since: datetime) -> None:
    """Its messages name the fields that were changed, and no values."""
    for entry in LogEntry.objects.filter(user=visit.user, action_time__gte=since).order_by("id"):
        if not (entry.content_type and (model := entry.content_type.model_class())):
            continue
        record = model._default_manager.filter(pk=entry.object_id).first()
        project_id = project_id_of(record) if record else None
        action, detail = ADMIN_ACTIONS[entry.action_flag], entry.get_change_message()
        _write(visit, action, model, entry.object_id, entry.object_repr, project_id, detail)
