from django.db.models import Count
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect
from django.views.decorators.http import require_POST, require_safe

from rollouts.errors import InvalidInput
from webapp.accounts.authentication import user_of
from webapp.accounts.models import Project
from webapp.pages.responses import outcome_as_message, paged, render_page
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
    project, typed = get_object_or_404(Project, pk=pk), request.POST
    username = Input(name="username", label="User name", text=typed.get("username", ""), required=True)
    role = Input(name="role", label="Role", widget="select", text=typed.get("role", Role.MEMBER))
    role.options = [Option(value, label) for value, label in Role.choices]
    if request.method == "POST":
        try:
            services.add_member(project, username=username.text, role=role.text, by=user_of(request))
        except InvalidInput as error:
            (role if "role" in error.problems else username).problems += error.problems.values()
        else:
            return redirect("pages:project", pk)
    members = project.memberships.select_related("user").order_by("user__username")
    context = {
        "project": project,
        "members": [(member, may_write_code(member.user)) for member in members],
        "is_owner": role_in(pk) == Role.OWNER,
        "is_default": project.name == services.DEFAULT_NAME,
        "username": username,
        "role": role,
    }
    status = 400 if username.problems or role.problems else 200
    return render_page(request, "projects/detail.html", context, status=status)


@require_POST
def rename(request: HttpRequest, pk: int) -> HttpResponse:
    with outcome_as_message(request, "The name is saved."):
        services.rename_project(get_object_or_404(Project, pk=pk), request.POST.get("name", ""))
    return redirect("pages:project", pk)


@require_POST
def change_member(request: HttpRequest, project: int, pk: int) -> HttpResponse:
    member, user = get_object_or_404(Membership, project=project, pk=pk), user_of(request)
    if "remove" in request.POST:
        with outcome_as_message(request, f"{member} is no longer in this project."):
            services.remove_member(member)
    else:
        writes_code = "writes_code" in request.POST if user.is_superuser else None
        with outcome_as_message(request, f"What {member} may do is saved."):
            services.change_member(member, role=request.POST.get("role"), writes_code=writes_code, by=user)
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
