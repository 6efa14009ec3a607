import re

import pytest
from django.test import Client
from django.urls import reverse
from django.views.defaults import server_error

from webapp.accounts.models import User
from webapp.accounts.services import create_sign_in_path, create_token, valid_token
from webapp.urls import pages

PASSWORD = "hazel and willow"


def test_every_page_but_signing_in_needs_a_login(db, client):
    guarded = [route for route in pages if not route.name.startswith("sign-in")]
    for route in guarded:
        path = reverse(f"pages:{route.name}", args=[1] * len(route.pattern.converters))
        for response in (client.get(path), client.post(path)):
            assert response.url.startswith("/sign-in/"), path


def test_a_link_signs_in_once_and_then_explains_itself(owner):
    path, first = create_sign_in_path(owner), Client()
    assert first.head(path).status_code == 405
    assert first.get(path, {"next": "/datasets/"}).url == "/datasets/"
    assert first.get("/").status_code == 200
    assert first.get(path).url == "/"
    second = Client().get(path)
    assert second.status_code == 403
    assert "coppice sign-in-link" in second.text


@pytest.mark.parametrize("wanted", ["https://example.invalid/", "//example.invalid", "javascript:1", "http"])
def test_a_link_leads_nowhere_else(owner, wanted):
    assert Client().get(create_sign_in_path(owner), {"next": wanted}).url == "/"


def test_the_owner_sets_a_password_and_needs_it_to_change_it(browser, owner):
    assert browser.post("/account/password/", {"new_password1": "x", "new_password2": "x"}).status_code == 400
    new = {"new_password1": PASSWORD, "new_password2": PASSWORD}
    assert "Your password is saved" in browser.post("/account/password/", new, follow=True).text
    assert browser.post("/account/password/", new).status_code == 400
    browser.post("/sign-out/")
    assert browser.get("/").status_code == 302
    assert "correct username" in browser.post("/sign-in/", {"username": "owner", "password": "no"}).text
    assert browser.post("/sign-in/", {"username": "owner", "password": PASSWORD}).url == "/"


def test_a_token_is_shown_once_and_can_be_revoked(browser, owner):
    assert browser.post("/account/tokens/", {"name": " "}).status_code == 400
    secret = re.search(r"cop_[\w-]+", browser.post("/account/tokens/", {"name": "laptop"}).text)[0]
    assert valid_token(secret).user == owner
    assert secret not in browser.get("/account/").text
    browser.post(f"/account/tokens/{owner.tokens.get().pk}/revoke/")
    assert valid_token(secret) is None


def test_another_users_token_cannot_be_revoked(browser, owner):
    token, secret = create_token(User.objects.create(username="other"), "theirs")
    assert browser.post(f"/account/tokens/{token.pk}/revoke/").status_code == 404
    assert valid_token(secret)


def test_error_pages_are_styled(browser, owner, rf):
    pages = {
        "Page not found": browser.get("/runs/99999999999999999999/"),
        "Not allowed": browser.get("/admin/runs/run/add/"),
        "This form has expired": Client(enforce_csrf_checks=True).post("/sign-in/"),
        "Something went wrong": server_error(rf.get("/")),
    }
    for heading, response in pages.items():
        assert f"<h1>{heading}</h1>" in response.text
        assert "layout.css" in response.text
