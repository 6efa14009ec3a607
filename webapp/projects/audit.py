"""Writes the audit log. Each service notes what it has done, and the admin's own history is copied."""

from collections.abc import Collection, Mapping
from datetime import datetime
from typing import Any, TypeVar

from django.contrib.admin.models import ADDITION, CHANGE, DELETION, LogEntry
from django.db.models import Model

from webapp.errors import MAX_NAME_LENGTH
from webapp.pages.schema_forms.texts import joined, label_of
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


def changes(before: Mapping[str, Any], after: Mapping[str, Any], *, hidden: Collection[str] = ()) -> str:
    """An entry's detail, such as "Name: from 'a' to 'b'." It is empty if nothing differs.

    Only short, plain values are quoted. Name in `hidden` every field that may hold a secret.
    """
    sentences = []
    for name, value in after.items():
        if before.get(name) != value:
            old, new = _quoted(before.get(name)), _quoted(value)
            is_shown = old and new and name not in hidden
            sentences.append(f"{label_of(name)}: {f'from {old} to {new}' if is_shown else 'changed'}.")
    return " ".join(sentences)


def _quoted(value: Any) -> str | None:
    if value is None or value in ("", []):
        return "none"
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, dict):
        return None
    text = ", ".join(map(str, value)) if isinstance(value, list) else str(value)
    if len(text) > MAX_NAME_LENGTH or "\n" in text or "://" in text:
        return None
    return text if isinstance(value, int | float) else f"'{text}'"


def changed_settings(before: Any, after: Any, path: str = "") -> list[str]:
    """The dotted names of the nested settings that differ. Their values may be code, URLs or keys."""
    if isinstance(before, list) and isinstance(after, list) and dict in map(type, [*before, *after]):
        before, after = dict(enumerate(before)), dict(enumerate(after))
    if not (isinstance(before, dict) and isinstance(after, dict)) or before.get("kind") != after.get("kind"):
        return [] if before == after else [path]
    keys = before | after
    return [
        name for key in keys for name in changed_settings(before.get(key), after.get(key), joined(path, key))
    ]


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
    for entry in LogEntry.objects.filter(user=visit.user, action_time__gte=since).order_by("id"):
        if not (entry.content_type and (model := entry.content_type.model_class())):
            continue
        record = model._default_manager.filter(pk=entry.object_id).first()
        project_id = project_id_of(record) if record else None
        action, detail = ADMIN_ACTIONS[entry.action_flag], entry.get_change_message()
        _write(visit, action, model, entry.object_id, entry.object_repr, project_id, detail)
