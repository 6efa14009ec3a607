from collections.abc import Callable
from contextlib import nullcontext, suppress

from django.contrib import messages
from django.db.models import Count, Q
from django.http import HttpRequest, HttpResponse
from django.shortcuts import get_object_or_404, redirect
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_POST

from rollouts.errors import InvalidInput
from webapp.accounts.authentication import user_of
from webapp.environments import services
from webapp.environments.archives import listings_of
from webapp.environments.duplicates import check_data
from webapp.environments.forms import EnvironmentForm, as_typed, edited_values, first_draft
from webapp.environments.models import ConnectionTest, Environment
from webapp.pages.edits import Edit, EditConflict
from webapp.pages.responses import paged, problems_to, render_page, whole_number
from webapp.projects.context import listed
from webapp.projects.relabelling import by_labels
from webapp.runs.listing import listed_runs

RECENT_RUNS = 10
TEST_PANEL = "environments/connection_test.html"
"""The part of a page that shows a test, with which each view of the "Test connection" button answers."""


def environment_list(request: HttpRequest) -> HttpResponse:
    environments = listed(
        request, Environment.objects.select_related("project", "current__dataset", "current__eval_dataset")
    )
    runs = Count("revisions__uses", filter=Q(revisions__uses__run__deleted_at=None))
    page = paged(request, by_labels(request, environments).annotate(run_count=runs).order_by("-id"))
    return render_page(request, "environments/list.html", {"page": page, "has_any": environments.exists()})


def environment_detail(request: HttpRequest, pk: int) -> HttpResponse:
    environment = get_object_or_404(Environment.objects.select_related("current"), pk=pk)
    number = whole_number(request.GET.get("revision")) or environment.revision.number
    revision = get_object_or_404(
        environment.revisions.select_related("dataset", "eval_dataset"), number=number
    )
    context = {
        "environment": environment,
        "revision": revision,
        "listings": listings_of(revision),
        "check": check_data(revision),
        "revisions": environment.revisions.select_related("created_by").defer("spec").order_by("-number"),
        "runs": listed_runs().filter(environments__revision__environment=environment)[:RECENT_RUNS],
    }
    return render_page(request, "environments/detail.html", context)


def edit_environment(request: HttpRequest, pk: int | None = None) -> HttpResponse:
    environment = None if pk is None else get_object_or_404(Environment, pk=pk)
    edit = environment and Edit(
        environment, lambda each: edited_values(services.draft_of(each)), request.POST
    )
    if request.method != "POST":
        typed = (
            as_typed(environment)
            if environment
            else first_draft(request.GET.get("dataset"), user_of(request))
        )
        form = EnvironmentForm(typed, environment)
    else:
        form = EnvironmentForm(request.POST, environment)
        with problems_to(form.add_problems), suppress(EditConflict):
            with edit.saving(form.values()) if edit else nullcontext():
                saved = form.save(user_of(request))
            messages.success(request, f"Saved as revision {saved.revision.number}.")
            return redirect("pages:environment", saved.pk)
    status = 400 if form.troubled else 200
    if environment and edit and edit.has_conflict:
        form, status = EnvironmentForm(edit.merged(request.POST, as_typed(environment)), environment), 409
    context = {"form": form, "environment": environment, "edit": edit}
    return render_page(request, "environments/edit.html", context, status=status)


@require_POST
def test_form(request: HttpRequest, pk: int | None = None) -> HttpResponse:
    environment = None if pk is None else get_object_or_404(Environment, pk=pk)
    form = EnvironmentForm(request.POST, environment)
    return _start_test(request, lambda: form.test(user_of(request)))


@require_POST
def test_saved(request: HttpRequest, pk: int) -> HttpResponse:
    environment = get_object_or_404(Environment, pk=pk)
    draft, user = services.draft_of(environment), user_of(request)
    return _start_test(
        request, lambda: services.start_connection_test(draft, environment=environment, user=user)
    )


@never_cache
def follow_test(request: HttpRequest, pk: int) -> HttpResponse:
    return render_page(request, TEST_PANEL, {"test": get_object_or_404(ConnectionTest, pk=pk)})


def _start_test(request: HttpRequest, start: Callable[[], ConnectionTest]) -> HttpResponse:
    try:
        return render_page(request, TEST_PANEL, {"test": start()})
    except InvalidInput as error:  # Part of the test's answer, and no failure of the request.
        return render_page(request, TEST_PANEL, {"problems": error.problems})
