"""Walks the URL table, so that a new route is tried as everybody without a line being added here."""

import logging
import re
import warnings
from types import SimpleNamespace

import pytest
from django.db import transaction
from django.http import HttpResponse
from django.test import Client
from django.urls import path
from rest_framework.decorators import api_view

from tests.webapp.projects.conftest import SECRET, person
from tests.webapp.projects.walk import METHODS, READS, contents, routes
from webapp.urls import urlpatterns as known

pytestmark = pytest.mark.timeout(1200)  # Each sends about a thousand requests.

PUBLIC = {"healthz", "sign-in/", "sign-in/<str:secret>/", "admin/login/"}
PERSONAL = re.compile(r"account/|sign-out/|api/v1/tokens/|admin/(logout|password_change)/|.*/leave/")
"""What anybody may do to themselves."""
FOR_OWNERS = re.compile(r".*(webhook|audit|projects/.*/rename/)")
CHURN = ("django_session", "accounts_apitoken", "environments_fingerprints")
"""Tables that reading writes to: when a token was last used, and a cache."""

in_both_parts = pytest.mark.parametrize(
    "in_admin", [False, pytest.param(True, marks=pytest.mark.full)], ids=["site", "admin"]
)


@pytest.fixture(autouse=True)
def _quiet(caplog):
    caplog.set_level(logging.ERROR, "django.request")


def send(who, method, route, address=None):
    """Gives the status, and all that came with it."""
    response = (who.api if route.is_api else who.page).generic(method, address or route.path)
    with warnings.catch_warnings(action="ignore"):  # That an asynchronous stream is read at once.
        body = b"".join(response) if method != "HEAD" else b""
    text = f"{response.headers}{body.decode(errors='replace')}"
    return SimpleNamespace(
        status=response.status_code, text=text, location=response.get("Location", ""), body=body
    )


def requests(in_admin, *, personal=False):
    found = [
        (method, route)
        for route in routes()
        if route.is_admin == in_admin and route.pattern not in PUBLIC
        for method in METHODS
        if personal or method in READS or not PERSONAL.match(route.pattern)
        # The admin's views tell only a POST from the rest.
        if not in_admin or method in ("GET", "POST")
    ]
    assert len(found) > 500
    return found


@in_both_parts
def test_an_anonymous_user_is_only_asked_to_sign_in(project, in_admin):
    anonymous, before = SimpleNamespace(page=Client(), api=Client()), contents()
    for method, route in requests(in_admin, personal=True):
        answer = send(anonymous, method, route)
        is_sent_away = answer.status == 302 and answer.location.startswith(("/sign-in/", "/admin/login/"))
        is_refused = answer.status == 401 or (route.pattern == "metrics" and answer.status == 405)
        assert is_sent_away or is_refused, (method, route.path, answer.status)
        assert SECRET not in answer.text
    assert contents() == before


@in_both_parts
def test_an_outsider_cannot_tell_that_the_project_exists(project, elsewhere, in_admin):
    outsider = person("outsider", {elsewhere: "owner"}, writes_code=True, is_staff=in_admin)
    before = contents(*CHURN)
    for method, route in requests(in_admin):
        answer, asked = send(outsider, method, route), (method, route.path)
        assert SECRET not in answer.text and answer.status < 500, asked
        if route.names_a_record and not route.pattern.startswith("api/v1/workers/"):
            assert answer.status in ((302, 403, 404) if in_admin else (404,)), asked
            if method in ("GET", "POST"):
                assert send(outsider, method, route, route.missing).status == answer.status, asked
        elif answer.body.startswith(b'{"results"') and not re.search(
            "projects|presets|tokens|workers", route.path
        ):
            assert answer.body == b'{"results":[],"next":null}', asked
    assert contents(*CHURN) == before


@pytest.mark.full
def test_a_user_in_no_project_can_change_nothing(project):
    loner = person("loner")
    before = contents(*CHURN)
    for method, route in requests(in_admin=False):
        answer = send(loner, method, route)
        assert SECRET not in answer.text and answer.status < 500, (method, route.path)
    assert contents(*CHURN) == before


@in_both_parts
def test_a_viewer_changes_nothing(project, elsewhere, in_admin):
    """Not even with every permission, and a project of their own."""
    viewer = person("viewer", {project: "viewer", elsewhere: "owner"}, writes_code=True, is_staff=in_admin)
    before = contents(*CHURN)
    for method, route in requests(in_admin):
        if method in READS[1:] and not FOR_OWNERS.match(route.pattern):
            continue  # They are admitted as a GET is.
        answer, asked = send(viewer, method, route), (method, route.path)
        assert answer.status < 500, asked
        assert f"{SECRET}_webhook" not in answer.text and f"ci.invalid/{SECRET}" not in answer.text, asked
        if in_admin:
            assert not (re.match("admin/(accounts|auth)/.", route.pattern) and answer.status != 403), asked
        elif route.model and (method not in READS or FOR_OWNERS.match(route.pattern)):
            assert answer.status in (403, 404), asked
    assert contents(*CHURN) == before


def test_a_viewer_is_offered_nothing_that_would_be_refused(project):
    viewer = person("viewer", {project: "viewer"})
    pages = {
        route.path: send(viewer, "GET", route)
        for route in routes()
        if not route.is_api and not route.is_admin
    }
    refused = {address for address, answer in pages.items() if answer.status in (403, 404)}
    assert "/runs/new/" in refused and sum(SECRET in answer.text for answer in pages.values()) > 20
    for address, answer in pages.items():
        if answer.status == 200 and not address.startswith(("/account/", "/sign-in/")):
            assert not refused & set(re.findall(r'href="([^"?#]*)', answer.text)), address
            for form in re.findall(r'<form[^>]*method="post".*?</form>', answer.text, re.DOTALL):
                submits = re.search('<button(?! type="button")', form)
                assert not submits or re.search("/sign-out/|/leave/", form), address


@pytest.mark.full
@pytest.mark.parametrize("role", ["member", "owner"])
def test_those_with_the_role_get_through(project, role):
    """Without this, a walk whose paths led nowhere would pass."""
    insider, seen = person("insider", {project: role}, writes_code=True), 0
    for method, route in requests(in_admin=False):
        is_owners = FOR_OWNERS.match(route.pattern) or (method != "GET" and "projects/<" in route.pattern)
        if method in READS[1:] or not route.model or "launch-keys" in route.pattern:
            continue
        with transaction.atomic():
            answer = send(insider, method, route)
            transaction.set_rollback(True)
        assert (answer.status in (401, 403, 404)) == bool(is_owners and role == "member"), (
            method,
            route.path,
        )
        seen += SECRET in answer.text
    assert seen > 40


def test_a_route_that_nobody_has_classified_is_for_administrators(administrator, project, settings):
    class Urls:
        urlpatterns = [
            path("new/", lambda request: HttpResponse()),
            path("api/v1/new/<int:pk>/", api_view(["GET"])(lambda request, pk: HttpResponse())),
            *known,
        ]

    settings.ROOT_URLCONF = Urls
    for who, status in ((person("lead", {project: "owner"}, is_staff=True), 403), (administrator, 200)):
        assert (who.page.get("/new/").status_code, who.api.get("new/1/").status_code) == (status, status)
