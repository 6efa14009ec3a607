from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from django.db import connection
from django.db.models import F
from django.test import Client

from webapp.accounts import signing_in
from webapp.accounts.models import FailedSignIn, User
from webapp.accounts.services import create_sign_in_path
from webapp.broker import broker_client

PASSWORD = "hazel and willow"


@pytest.fixture(autouse=True)
def with_password(owner):
    owner.set_password(PASSWORD)
    owner.save()


def attempt(password="wrong", *, name="owner", address="192.0.2.1", browser=None, path="/sign-in/"):
    return (browser or Client()).post(path, {"username": name, "password": password}, REMOTE_ADDR=address)


def statuses(count, **options):
    return [attempt(**options).status_code for _ in range(count)]


@pytest.mark.parametrize("path", ["/sign-in/", "/admin/login/"])
def test_five_failures_close_a_name_to_an_address_for_a_while(path):
    assert statuses(6, path=path) == [200] * 5 + [429]
    with broker_client() as broker:
        broker.flushall()
    refusal = attempt(PASSWORD, path=path)
    assert refusal.status_code == 429 and "Too many attempts" in refusal.text
    assert 0 < int(refusal["Retry-After"]) <= 900
    assert attempt(PASSWORD, path=path, address="192.0.2.2").status_code == 302
    FailedSignIn.objects.update(created_at=F("created_at") - signing_in.WINDOW)
    assert attempt(PASSWORD, path=path).status_code == 302
    assert not FailedSignIn.objects.exists()


def test_an_unknown_name_is_treated_alike_and_not_kept():
    assert statuses(6, name="my secret") == [200] * 5 + [429]
    assert "secret" not in str(list(FailedSignIn.objects.values()))


def test_an_address_cannot_try_many_names_even_with_an_account_of_its_own(monkeypatch):
    monkeypatch.setattr(signing_in, "PER_ADDRESS", 3)
    for number in range(3):
        assert attempt(PASSWORD, address="2001:db8::1").status_code == 302
        assert attempt(name=f"user{number}", address=f"2001:db8::{number}").status_code == 200
    assert attempt(name="another", address="2001:db8::9").status_code == 429
    assert attempt(name="another", address="2001:db8:1::9").status_code == 200


def test_strangers_lock_out_neither_a_known_browser_nor_a_link(owner, monkeypatch):
    monkeypatch.setattr(signing_in, "PER_NAME", 3)
    known, teammates = Client(), Client()
    assert attempt(PASSWORD, browser=known).status_code == 302
    known.post("/sign-out/")
    teammates.get(create_sign_in_path(User.objects.create(username="teammate")))

    assert [attempt(address=f"192.0.2.{at}").status_code for at in range(4)] == [200] * 3 + [429]
    assert attempt(PASSWORD, browser=teammates).status_code == 429
    assert attempt(PASSWORD, browser=known).status_code == 302
    assert statuses(6, browser=known) == [200] * 5 + [429]
    assert Client().get(create_sign_in_path(owner)).status_code == 302


def test_wrong_links_are_throttled(client, owner, monkeypatch):
    monkeypatch.setattr(signing_in, "PER_ADDRESS", 2)
    assert [client.get(f"/sign-in/wrong{at}/").status_code for at in range(3)] == [403, 403, 429]
    assert client.get(create_sign_in_path(owner)).status_code == 302


def test_a_session_cannot_guess_its_old_password(client, owner):
    client.force_login(owner)

    def change(old):
        return client.post("/account/password/", {"old_password": old, "new_password1": "x"}).status_code

    assert [change(PASSWORD) for _ in range(6)] == [400] * 6
    assert [change("wrong") for _ in range(6)] == [400] * 5 + [429]


def test_attempts_at_the_same_moment_are_all_counted(transactional_db):
    def status(_):
        try:
            return attempt().status_code
        finally:
            connection.close()

    with ThreadPoolExecutor(12) as threads:
        assert sorted(threads.map(status, range(12))) == [200] * 5 + [429] * 7


def test_only_what_a_trusted_proxy_says_of_the_address_is_believed(server):
    for peer in ("127.0.0.1", "127.0.0.2"):
        with httpx.Client(transport=httpx.HTTPTransport(local_address=peer), timeout=30) as client:
            # The client made up the first, and the proxy added the second.
            client.get(
                f"http://{server}/sign-in/wrong/", headers={"X-Forwarded-For": "192.0.2.66, 192.0.2.7"}
            )
    assert [each.address for each in FailedSignIn.objects.order_by("id")] == ["192.0.2.7", "127.0.0.2"]
