from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from django.contrib import messages
from django.db.models import Count
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect
from django.views.decorators.http import require_POST, require_safe

from rollouts.errors import InvalidInput
from webapp.accounts.authentication import user_of
from webapp.accounts.models import Project
from webapp.pages.edits import Edit, EditConflict, version_of
from webapp.pages.responses import outcome_as_message, paged, problems_to, render_page
from webapp.pages.schema_forms import Input, Option
from webapp.projects import services
from webapp.projects.api import AuditFilters
from webapp.projects.code import may_write_code
from webapp.projects.models import AuditEntry, Membership, Role
from webapp.projects.scope import role_in, visible

ENTRIES_PER_PAGE = 50


def project_list(request: HttpRequest) -> HttpResponse:
    name = Input(name="name", label="Name", text=request.POST.get("name", ""), required=True)
    if request.method == "POST":
        try:
            return redirect("pages:project", services.create_project(name.text, user=user_of(request)).pk)
        except InvalidInput as error:
            name.problems += error.problems.values()
    projects = visible(Project.objects.annotate(people=Count("memberships")).order_by("name"))
    context = {
        "projects": [(project, role_in(project.pk)) for project in projects],
        "name": name if services.may_create_projects(user_of(request)) else None,
    }
    return render_page(request, "projects/list.html", context, status=400 if name.problems else 200)


def project_detail(request: HttpRequest, pk: int) -> HttpResponse:
    """A POST adds a member."""
    project = get_object_or_404(Project, pk=pk)
    username, role = _member_inputs(request.POST)
    if request.method == "POST":
        try:
            services.add_member(project, username=username.text, role=role.text, by=user_of(request))
        except InvalidInput as error:
            (role if "role" in error.problems else username).problems += error.problems.values()
        else:
            return redirect("pages:project", pk)
    status = 400 if username.problems or role.problems else 200
    return _project_page(request, project, status, username=username, role=role)


def _member_inputs(typed: Mapping[str, Any]) -> tuple[Input, Input]:
    roles = [Option(value, label) for value, label in Role.choices]
    return (
        Input(name="username", label="User name", text=typed.get("username", ""), required=True),
        Input(name="role", label="Role", widget="select", text=typed.get("role", Role.MEMBER), options=roles),
    )


def _project_page(request: HttpRequest, project: Project, status: int, **shown: Any) -> HttpResponse:
    members = project.memberships.select_related("user").order_by("user__username")
    username, role = _member_inputs({})
    context = {
        "project": project,
        "members": [(each, may_write_code(each.user), version_of(_rights_of(each))) for each in members],
        "is_owner": role_in(project.pk) == Role.OWNER,
        "is_default": project.name == services.DEFAULT_NAME,
        "username": username,
        "role": role,
        "name": _name_input(project.name),
        "edit": Edit(project, _name_of, {}),
    }
    return render_page(request, "projects/detail.html", context | shown, status=status)


def _name_input(text: str) -> Input:
    return Input(name="name", label="Project's name", text=text, required=True)


def _name_of(project: Project) -> dict[str, Any]:
    return {"name": project.name}


def _rights_of(member: Membership) -> dict[str, Any]:
    return {"role": member.role, "writes_code": may_write_code(member.user)}


@require_POST
def rename(request: HttpRequest, pk: int) -> HttpResponse:
    project, name = get_object_or_404(Project, pk=pk), _name_input(request.POST.get("name", ""))
    edit = Edit(project, _name_of, request.POST)
    shown = problems_to(lambda problems: name.problems.extend(problems.values()))
    with shown, suppress(EditConflict), edit.saving({"name": name.text}):
        services.rename_project(project, name.text)
        messages.success(request, "The name is saved.")
        return redirect("pages:project", pk)
    project.refresh_from_db()
    name.text = edit.taken.get("name", name.text)
    return _project_page(request, project, 409 if edit.has_conflict else 400, name=name, edit=edit)


@require_POST
def change_member(request: HttpRequest, project: int, pk: int) -> HttpResponse:
    member, user = get_object_or_404(Membership, project=project, pk=pk), user_of(request)
    if "remove" in request.POST:
        with outcome_as_message(request, f"{member} is no longer in this project."):
            services.remove_member(member)
    else:
        typed: dict[str, Any] = {"role": request.POST.get("role")}
        if user.is_superuser:
            typed["writes_code"] = "writes_code" in request.POST
        edit = Edit(member, _rights_of, request.POST)
        with outcome_as_message(request, f"What {member} may do is saved."), edit.saving(typed):
            services.change_member(member, **typed, by=user)
    has_left = member.pk is None and member.user == user
    return redirect("pages:projects") if has_left else redirect("pages:project", project)


@require_POST
def leave(request: HttpRequest, pk: int) -> HttpResponse:
    member = get_object_or_404(Membership, project=pk, user=user_of(request))
    with outcome_as_message(request, "You have left the project."):
        services.remove_member(member)
        return redirect("pages:projects")
    return redirect("pages:project", pk)


@require_safe
def audit_log(request: HttpRequest, pk: int) -> HttpResponse:
    project = get_object_or_404(Project, pk=pk)
    entries = AuditEntry.objects.filter(project=project)
    page = paged(request, AuditFilters(request.GET, entries.order_by("-id")).qs, ENTRIES_PER_PAGE)
    choices = [
        (
            field,
            label,
            request.GET.get(field),
            entries.order_by(field).values_list(field, flat=True).distinct(),
        )
        for field, label in (("username", "Anybody"), ("action", "Any action"), ("record_type", "Any record"))
    ]
    context = {"project": project, "page": page, "choices": choices}
    return render_page(request, "projects/audit_log.html", context)
