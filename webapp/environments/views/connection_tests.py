"""The "Test connection" button. Each view answers with the part of a page that shows the test."""

from collections.abc import Callable

from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_POST

from rollouts.errors import InvalidInput
from webapp.accounts.authentication import user_of
from webapp.environments.forms import EnvironmentForm
from webapp.environments.models import ConnectionTest, Environment
from webapp.environments.services import draft_of, start_connection_test
from webapp.pages.responses import render_page

TEMPLATE = "environments/connection_test.html"


@require_POST
def of_form(request: HttpRequest, pk: int | None = None) -> HttpResponse:
    environment = None if pk is None else get_object_or_404(Environment, pk=pk)
    form = EnvironmentForm(request.POST, environment)
    return _start(request, lambda: form.test(user_of(request)))


@require_POST
def of_saved(request: HttpRequest, pk: int) -> HttpResponse:
    environment = get_object_or_404(Environment, pk=pk)
    draft, user = draft_of(environment), user_of(request)
    return _start(request, lambda: start_connection_test(draft, environment=environment, user=user))


@never_cache
def progress(request: HttpRequest, pk: int) -> HttpResponse:
    return render_page(request, TEMPLATE, {"test": get_object_or_404(ConnectionTest, pk=pk)})


def _start(request: HttpRequest, start: Callable[[], ConnectionTest]) -> HttpResponse:
    try:
        test = start()
    except InvalidInput as error:  # Part of the test's answer, and no failure of the request.
        return render_page(request, TEMPLATE, {"problems": error.problems})
    return render_page(request, TEMPLATE, {"test": test})
