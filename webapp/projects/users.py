"""Deactivating an account, which keeps all that its user made, and reactivating it."""

from django.contrib.auth import SESSION_KEY
from django.contrib.sessions.models import Session
from django.db import transaction
from django.db.models import QuerySet
from django.dispatch import Signal
from django.utils import timezone

from webapp.accounts.models import Project, SignInLink, User
from webapp.errors import Conflict
from webapp.projects import audit
from webapp.projects.models import Membership, Role

access_reduced = Signal()
"""Sent with a `user` who may now see fewer projects, and the `project_id` if it is just one.

The apps above then stop what that user set up there.
"""


@transaction.atomic
def deactivate_user(user: User, *, by: User) -> User:
    """Tokens and open websockets need nothing here, since every use of one checks its user."""
    check_may_deactivate(user, by=by)
    if _set_active(user, False):
        # Deleted, so that reactivating the account signs no browser in again.
        sessions = Session.objects.filter(expire_date__gt=timezone.now()).iterator()
        theirs = [each.pk for each in sessions if each.get_decoded().get(SESSION_KEY) == str(user.pk)]
        Session.objects.filter(pk__in=theirs).delete()
        SignInLink.objects.filter(user=user).delete()
        access_reduced.send(User, user=user)
    return user


@transaction.atomic
def reactivate_user(user: User) -> User:
    """Their roles, password and tokens work again. Their webhooks stay off until an owner turns them on."""
    _set_active(user, True)
    return user


def _set_active(user: User, is_active: bool) -> bool:
    """False if it was so already. Each of their projects has the entry too, for its owners to read."""
    user.is_active = is_active
    if not User.objects.filter(pk=user.pk, is_active=not is_active).update(is_active=is_active):
        return False
    for record in (user, *user.memberships.all()):
        audit.note("reactivate" if is_active else "deactivate", record)
    return True


def check_may_deactivate(user: User, *, by: User) -> None:
    keep_an_administrator(user)
    if user.pk == by.pk:
        raise Conflict("You cannot deactivate your own account. Ask another administrator.")


def keep_an_administrator(leaving: User) -> None:
    """The caller has a transaction. The locks keep two administrators from removing each other at once."""
    able = User.objects.filter(is_superuser=True, is_staff=True, is_active=True).order_by("id")
    if list(able.select_for_update(no_key=True)) == [leaving]:
        raise Conflict(
            f"{leaving} is the last administrator. Make somebody else a superuser with staff status first."
        )


def owned_alone(user: User) -> QuerySet[Project]:
    """The projects that have no other active owner."""
    owners = Membership.objects.filter(role=Role.OWNER)
    others = owners.filter(user__is_active=True).exclude(user=user)
    owned = Project.objects.filter(pk__in=owners.filter(user=user).values("project"))
    return owned.exclude(pk__in=others.values("project")).order_by("name")
