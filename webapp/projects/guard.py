"""Admits or refuses every request before its view runs: pages and the admin here, REST once it has a user."""

import re
from collections.abc import Callable, Mapping
from typing import Any, cast

from django.apps import apps
from django.core.exceptions import PermissionDenied
from django.http import Http404, HttpRequest, HttpResponse
from django.urls import ResolverMatch
from django.utils import timezone
from rest_framework.permissions import SAFE_METHODS, BasePermission
from rest_framework.request import Request

from webapp.accounts.models import User
from webapp.projects import audit
from webapp.projects.models import AuditEntry, Role
from webapp.projects.routes import plain, rule_for
from webapp.projects.scope import Visit, current_visit, require_role, roles_of, visible, visiting

ADMIN_FRAME = {"index", "app_list", "jsi18n", "login", "logout", "password_change", "password_change_done"}
FOR_ADMINISTRATORS = "Only an administrator may do this."
ID = re.compile(r"(?<=/)[0-9]{1,18}(?=/)")


def admit(visit: Visit, user: User, route: str, ids: Mapping[str, Any], *, writes: bool) -> None:
    """Raises 404 for a record of another project, just as for none, and 403 for too low a role."""
    _identify(visit, user)
    if (rule := rule_for(route)) is None:
        if not visit.is_administrator:
            raise PermissionDenied(FOR_ADMINISTRATORS)
        return
    needed = rule.needs.to_write if writes else rule.needs.to_read
    visit.needed = needed or Role.VIEWER
    if rule.model and (writes or not visit.is_administrator):
        model = apps.get_model(rule.model)
        pk = next(value for value in ids.values() if isinstance(value, int))
        if (record := visible(model._default_manager.filter(pk=pk)).first()) is None:
            raise Http404(f"There is no {model._meta.verbose_name} {pk}.")
        visit.record = record
        require_role(record)
    elif needed and not visit.holds_anywhere(needed):
        raise PermissionDenied(f"This needs the role {needed} in a project. Ask a project's owner.")


def _identify(visit: Visit, user: User) -> None:
    visit.user, visit.roles = user, {} if user.is_superuser else roles_of(user)


def _admit_request(request: HttpRequest | Request, via: str) -> None:
    visit, match = cast(Visit, current_visit()), cast(ResolverMatch, request.resolver_match)
    visit.via, writes = via, request.method not in SAFE_METHODS
    admit(visit, cast(User, request.user), plain(match.route), match.kwargs, writes=writes)


class RoleMiddleware:
    def __init__(self, get_response: Callable[[HttpRequest], HttpResponse]) -> None:
        self.get_response = get_response

    def __call__(self, request: HttpRequest) -> HttpResponse:
        with visiting(Visit()) as visit:
            began, response = timezone.now(), self.get_response(request)
            has_written = request.method not in SAFE_METHODS and response.status_code < 400
            if has_written and visit.via == AuditEntry.Via.ADMIN:
                audit.copy_admin_history(visit, since=began)
            return response

    def process_view(self, request: HttpRequest, view: Any, *_: Any) -> None:
        if not getattr(view, "login_required", True):  # Public, or REST.
            return
        match = cast(ResolverMatch, request.resolver_match)
        if match.namespace != "admin":
            return _admit_request(request, AuditEntry.Via.PAGE)
        visit = cast(Visit, current_visit())
        visit.via = AuditEntry.Via.ADMIN
        _identify(visit, cast(User, request.user))
        # Whoever may edit users, groups or memberships can give themselves any role.
        is_scoped = getattr(getattr(view, "model_admin", None), "is_scoped_by_project", False)
        if not (visit.is_administrator or is_scoped or match.url_name in ADMIN_FRAME):
            raise PermissionDenied(FOR_ADMINISTRATORS)


class HasRole(BasePermission):
    def has_permission(self, request: Request, view: Any) -> bool:
        if request.user.is_authenticated:
            _admit_request(request, AuditEntry.Via.API)
        return request.user.is_authenticated


def may_open(user: User, path: str) -> bool:
    """For websockets, which ask at the handshake and again for as long as one is open."""
    ids = {text: int(text) for text in ID.findall(path)}
    try:
        with visiting(Visit()) as visit:
            admit(visit, user, plain(ID.sub("ID", path).removeprefix("/")), ids, writes=False)
    except (Http404, PermissionDenied):
        return False
    return True
