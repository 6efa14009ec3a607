"""What the user of the request that is being served may see and use.

The request is kept in a context variable, so that a form or a serializer's field is scoped without anybody
having to hand it the user. Outside a request, as in a worker, nothing is hidden.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

from django.core.exceptions import PermissionDenied
from django.db.models import Model, QuerySet

from webapp.accounts.models import User
from webapp.projects.models import AuditEntry, Role
from webapp.projects.ownership import deletable_parents, project_id_of, project_path

Rows = TypeVar("Rows", bound=QuerySet[Any])

# A webhook's URL is often a secret itself.
OWNERS_ONLY = {"automation.Webhook", "automation.Delivery", "projects.AuditEntry"}


@dataclass
class Visit:
    """One request. It sees nothing until the guard has admitted a user."""

    user: User | None = None
    roles: dict[int, str] = field(default_factory=dict)
    """By project id."""
    needed: Role = Role.VIEWER
    """The role that the request needs in each project that it names."""
    record: Model | None = None
    """What its URL names."""
    via: str = AuditEntry.Via.PAGE

    @property
    def is_administrator(self) -> bool:
        return bool(self.user and self.user.is_superuser)

    def projects(self, role: Role) -> list[int]:
        """Those in which the user was given at least this role."""
        return [project for project, held in self.roles.items() if held in role.and_above]

    def holds(self, role: Role, project_id: int | None) -> bool:
        return self.is_administrator or project_id in self.projects(role)

    def holds_anywhere(self, role: Role) -> bool:
        return self.is_administrator or bool(self.projects(role))

    def may(self, role: Role) -> bool:
        """In the project of the record that the URL names, or else in any."""
        if self.record is None or self.is_administrator:
            return self.holds_anywhere(role)
        return self.holds(role, project_id_of(self.record))


_current: ContextVar[Visit | None] = ContextVar("visit", default=None)


def current_visit() -> Visit | None:
    return _current.get()


@contextmanager
def visiting(visit: Visit) -> Iterator[Visit]:
    token = _current.set(visit)
    try:
        yield visit
    finally:
        _current.reset(token)


def roles_of(user: User) -> dict[int, str]:
    return dict(user.memberships.values_list("project", "role"))


def role_in(project_id: int) -> str | None:
    """The current user's."""
    visit = current_visit() or Visit()
    return Role.OWNER if visit.is_administrator else visit.roles.get(project_id)


def visible(rows: Rows, role: Role = Role.VIEWER) -> Rows:
    """Those of the projects in which the user has at least this role."""
    visit = current_visit()
    if visit is None:
        return rows.all()
    model: type[Model] = rows.model
    for lookup, parent in deletable_parents(model):  # Its rows outlast its deletion for a while.
        rows = rows.exclude(**{f"{lookup}__in": parent._base_manager.exclude(deleted_at=None)})
    if visit.is_administrator:
        return rows.all()
    if (path := project_path(model)) is None:
        return rows.none()
    role = Role.OWNER if model._meta.label in OWNERS_ONLY else role
    return rows.filter(**{f"{path}__in": visit.projects(role)})


def usable(rows: Rows) -> Rows:
    """What a form may offer."""
    return visible(rows, Role.MEMBER)


def require_role(record: Model) -> None:
    """For a record that is visible, and that a request names in its body or its query."""
    visit = current_visit()
    if visit is None or visit.is_administrator:
        return
    if not visit.holds(visit.needed, project_id_of(record)):
        raise PermissionDenied(f"This needs the role {visit.needed} in the project. Ask one of its owners.")
