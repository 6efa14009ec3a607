"""What pages take from the user's projects."""

from typing import Any

from django.http import HttpRequest

from webapp.accounts.models import Project
from webapp.pages.responses import whole_number
from webapp.projects.models import Role
from webapp.projects.scope import Rows, Visit, current_visit, visible


def roles(request: HttpRequest) -> dict[str, Any]:
    """A context processor."""
    visit = current_visit() or Visit()
    return {
        "can_act": visit.may(Role.MEMBER),
        "has_projects": visit.holds_anywhere(Role.VIEWER),
        "own_projects": visible(Project.objects.order_by("name")),
        "shown_project": whole_number(request.GET.get("project")),
        "owns_projects": visit.holds_anywhere(Role.OWNER),
    }


def listed(request: HttpRequest, rows: Rows) -> Rows:
    """Those that the user may see, of one project if the query names it."""
    project = whole_number(request.GET.get("project"))
    return visible(rows if project is None else rows.filter(project=project))
