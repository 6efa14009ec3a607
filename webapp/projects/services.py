"""What users do to projects and their members, for pages and the API alike."""

from django.contrib.auth.models import Permission
from django.core.exceptions import PermissionDenied
from django.db import IntegrityError, transaction

from rollouts.errors import InvalidInput
from webapp.accounts.models import Project, User
from webapp.errors import Conflict, checked_name
from webapp.fields import storable
from webapp.projects import audit
from webapp.projects.code import PERMISSION, may_write_code
from webapp.projects.models import Membership, Role
from webapp.projects.users import access_reduced

DEFAULT_NAME = "default"


def default_project() -> Project:
    return Project.objects.get_or_create(name=DEFAULT_NAME)[0]


def usual_project(user: User, role: Role = Role.MEMBER) -> Project:
    """Where a record goes for which no project is named: the default one, or else the user's only one."""
    if user.is_superuser:
        return default_project()
    held = list(Project.objects.filter(memberships__user=user, memberships__role__in=role.and_above))
    for project in held:
        if project.name == DEFAULT_NAME or len(held) == 1:
            return project
    if not held:
        raise PermissionDenied(f"This needs the role {role} in a project. Ask a project's owner.")
    choices = ", ".join(f"{project.name} ({project.pk})" for project in held)
    raise InvalidInput({"project": f"Choose one of your projects: {choices}."})


def may_create_projects(user: User) -> bool:
    return user.has_perm("accounts.add_project")


def check_may_create(user: User) -> None:
    if not may_create_projects(user):
        raise PermissionDenied("Making a project needs a permission that only an administrator can give.")


@transaction.atomic
def create_project(name: str, *, user: User) -> Project:
    """The user becomes its owner."""
    check_may_create(user)
    project = _named(Project(), name)
    Membership.objects.create(project=project, user=user, role=Role.OWNER)
    return audit.note("create", project)


@transaction.atomic
def rename_project(project: Project, name: str) -> Project:
    if (before := project.name) == name.strip():
        return project
    check_may_rename(before)
    return audit.note(
        "change", _named(project, name), audit.changes({"name": before}, {"name": project.name})
    )


def check_may_rename(name: str) -> None:
    if name == DEFAULT_NAME:
        problem = "The default project keeps its name, since records that name no project go there."
        raise InvalidInput({"name": f"{problem} Make a new project instead."})


def _named(project: Project, name: str) -> Project:
    default_project()  # So that nobody comes to own it by taking its name.
    project.name = checked_name(name)
    try:
        with transaction.atomic():
            project.save()
    except IntegrityError:
        raise InvalidInput({"name": f"There is already a project named '{project.name}'."}) from None
    return project


@transaction.atomic
def add_member(
    project: Project, *, username: str, role: str, by: User, writes_code: bool | None = None
) -> Membership:
    if (user := User.objects.filter(username=storable(username.strip()), is_active=True).first()) is None:
        raise InvalidInput({"username": "There is no such user. An administrator can add or reactivate one."})
    membership, is_new = Membership.objects.get_or_create(
        project=project, user=user, defaults={"role": _checked_role(role)}
    )
    if not is_new:
        raise InvalidInput({"username": f"{user} is in this project already."})
    audit.note("create", membership, f"As {role}.")
    _set_code_permission(membership, writes_code, by)
    return membership


@transaction.atomic
def change_member(
    membership: Membership, *, by: User, role: str | None = None, writes_code: bool | None = None
) -> Membership:
    if role is not None and _checked_role(role) != membership.role:
        _keep_an_owner(membership)
        audit.note("change", membership, f"From {membership.role} to {role}.")
        Membership.objects.filter(pk=membership.pk).update(role=role)
        membership.role = role
    _set_code_permission(membership, writes_code, by)
    return membership


@transaction.atomic
def remove_member(membership: Membership) -> None:
    _keep_an_owner(membership)
    audit.note("delete", membership, f"Was {membership.role}.")
    membership.delete()
    access_reduced.send(User, user=membership.user, project_id=membership.project_id)


def _checked_role(role: str) -> str:
    if role not in Role.values:
        raise InvalidInput({"role": f"Choose one of {', '.join(Role.values)}."})
    return role


def _keep_an_owner(leaving: Membership) -> None:
    """The lock keeps two owners from leaving at once."""
    project = Project.objects.select_for_update(no_key=True).get(pk=leaving.project_id)
    owners = project.memberships.filter(role=Role.OWNER, user__is_active=True)
    if list(owners) == [leaving]:
        raise Conflict(f"{leaving} is the project's last owner. Make somebody else an owner first.")


def _set_code_permission(membership: Membership, wanted: bool | None, by: User) -> None:
    """It is the user's in every project, since all projects share the workers."""
    if wanted is None or wanted == may_write_code(membership.user):
        return
    if not by.is_superuser:
        raise PermissionDenied("Only an administrator can give or take the permission to write code.")
    app, codename = PERMISSION.split(".")
    permission, held = (
        Permission.objects.get(content_type__app_label=app, codename=codename),
        membership.user.user_permissions,
    )
    (held.add if wanted else held.remove)(permission)
    membership.user = User.objects.get(pk=membership.user_id)  # A user remembers their permissions.
    if may_write_code(membership.user) != wanted:
        problem = f"{membership} has it as an administrator or through a group. Change that in the admin."
        raise InvalidInput({"writes_code": problem})
    audit.note("change", membership, "May write code." if wanted else "May no longer write code.")
