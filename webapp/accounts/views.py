from collections.abc import Mapping
from typing import Any

from django.conf import settings
from django.contrib import messages
from django.contrib.auth import login, update_session_auth_hash
from django.contrib.auth.decorators import login_not_required
from django.contrib.auth.forms import AuthenticationForm, PasswordChangeForm, SetPasswordForm
from django.contrib.auth.views import LoginView
from django.db import transaction
from django.db.models import Count
from django.http import Http404, HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect
from django.utils import timezone
from django.utils.http import url_has_allowed_host_and_scheme
from django.views.decorators.cache import never_cache
from django.views.decorators.debug import sensitive_post_parameters
from django.views.decorators.http import require_GET, require_POST, require_safe

from rollouts.errors import InvalidInput
from webapp.accounts import services, signing_in
from webapp.accounts.authentication import user_of
from webapp.accounts.models import User
from webapp.automation.webhooks.makers import webhooks_of
from webapp.fields import storable
from webapp.jobs.models import ACTIVE
from webapp.pages.edits import is_resent, lock
from webapp.pages.responses import outcome_as_message, paged, render_page, whole_number
from webapp.pages.schema_forms import Input, Option
from webapp.projects import audit, credentials, users
from webapp.projects.models import AuditEntry
from webapp.runs.models import Run

TOKEN_LIFETIMES = [Option(str(days), f"{days} days") for days in (7, 30, services.TOKEN_DAYS, 365)]
USERS_PER_PAGE, ENTRIES_SHOWN = 50, 10


class SignIn(LoginView):
    template_name = "accounts/sign_in.html"

    def form_valid(self, form: AuthenticationForm) -> HttpResponse:
        response = super().form_valid(form)
        signing_in.remember_browser(response, user_of(self.request))
        return response


@login_not_required
@never_cache
@require_GET  # Not HEAD, with which a link checker would use the link up.
def sign_in_by_link(request: HttpRequest, secret: str) -> HttpResponse:
    """Wrong links are throttled. A right one cannot have been guessed, and is the way back in after a lock-out."""
    if user := services.redeem_sign_in_link(secret):
        login(request, user, settings.AUTHENTICATION_BACKENDS[0])
    elif not request.user.is_authenticated:
        signing_in.begin_attempt(request, username="")
        return render_page(request, "accounts/link_used.html", {}, status=403)
    wanted = request.GET.get("next", "")
    is_safe = url_has_allowed_host_and_scheme(wanted, request.get_host(), require_https=request.is_secure())
    response = redirect(wanted if is_safe and wanted.startswith("/") else settings.LOGIN_REDIRECT_URL)
    if user:
        signing_in.remember_browser(response, user)
    return response


def account(request: HttpRequest, *, status: int = 200, **shown: Any) -> HttpResponse:
    user = user_of(request)
    context = {
        "password_form": _password_form(user),
        "token_inputs": _token_inputs("", str(services.TOKEN_DAYS), {}),
        "tokens": user.tokens.order_by("-id"),
    }
    return render_page(request, "accounts/account.html", context | shown, status=status)


@require_POST
@sensitive_post_parameters()
def set_password(request: HttpRequest) -> HttpResponse:
    form = _password_form(user_of(request), request.POST)
    attempt = signing_in.begin_attempt(request, user_of(request).get_username())
    if not form.has_error("old_password"):
        signing_in.forgive(attempt)
    if not form.is_valid():
        return account(request, status=400, password_form=form)
    update_session_auth_hash(request, form.save())
    audit.note("change", User.objects.get(pk=user_of(request).pk), "Password: changed.")  # Not the lazy one.
    messages.success(request, "Your password is saved.")
    return redirect("pages:account")


@require_POST
@never_cache
@transaction.atomic
def create_token(request: HttpRequest) -> HttpResponse:
    name, days = request.POST.get("name", ""), request.POST.get("days") or str(services.TOKEN_DAYS)
    lock(user := User.objects.get(pk=user_of(request).pk))
    if is_resent(request.POST, user.tokens.filter(name=storable(name.strip()))):
        messages.info(
            request, "That token was made already. If you lack its secret, revoke it and make another."
        )
        return redirect("pages:account")
    try:
        _, secret = credentials.create_own_token(user, name, whole_number(days) or 0)
    except InvalidInput as error:
        return account(request, status=400, token_inputs=_token_inputs(name, days, error.problems))
    # Shown at once, since a redirect would have to keep the secret somewhere.
    return account(request, secret=secret)


@require_POST
def revoke_token(request: HttpRequest, pk: int) -> HttpResponse:
    if not credentials.revoke_token(user_of(request), pk):
        raise Http404
    messages.success(request, "The token is revoked.")
    return redirect("pages:account")


@require_safe
def user_list(request: HttpRequest) -> HttpResponse:
    search = storable(request.GET.get("search", "").strip())
    found = User.objects.filter(username__icontains=search).annotate(project_count=Count("memberships"))
    page = paged(request, found.order_by("-is_active", "username"), USERS_PER_PAGE)
    return render_page(request, "accounts/users.html", {"page": page, "search": search})


@require_safe
def user_detail(request: HttpRequest, pk: int) -> HttpResponse:
    person = get_object_or_404(User, pk=pk)
    context = {
        "person": person,
        "memberships": person.memberships.select_related("project").order_by("project__name"),
        "token_count": person.tokens.filter(expires_at__gt=timezone.now()).count(),
        "webhooks": webhooks_of(person).order_by("name"),
        "run_count": Run.objects.filter(created_by=person, status__in=ACTIVE).count(),
        "owned_alone": users.owned_alone(person),
        "entries": AuditEntry.objects.filter(record_type="user", record_id=pk).order_by("-id")[
            :ENTRIES_SHOWN
        ],
    }
    return render_page(request, "accounts/user.html", context)


@require_POST
def deactivate(request: HttpRequest, pk: int) -> HttpResponse:
    person = get_object_or_404(User, pk=pk)
    with outcome_as_message(request, f"{person} is deactivated."):
        users.deactivate_user(person, by=user_of(request))
    return redirect("pages:user", pk)


@require_POST
def reactivate(request: HttpRequest, pk: int) -> HttpResponse:
    messages.success(request, f"{users.reactivate_user(get_object_or_404(User, pk=pk))} can sign in again.")
    return redirect("pages:user", pk)


def _password_form(user: User, data: Any = None) -> "SetPasswordForm[User]":
    form = (PasswordChangeForm if user.has_usable_password() else SetPasswordForm)(user, data)
    for field in form.fields.values():
        field.widget.attrs.pop("autofocus", None)
        field.help_text = ""
    return form


def _token_inputs(name: str, days: str, problems: Mapping[str, str]) -> list[Input]:
    inputs = [
        Input(name="name", label="Name of a new token", text=name, required=True),
        Input(name="days", label="Lifetime", text=days, widget="select", options=TOKEN_LIFETIMES),
    ]
    for each in inputs:
        if each.name in problems:
            each.problems.append(problems[each.name])
    return inputs
