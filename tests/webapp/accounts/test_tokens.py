import json
from datetime import timedelta

import pytest
from django.contrib.sessions.models import Session
from django.forms import model_to_dict
from django.utils import timezone
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from webapp.accounts.models import ApiToken, User
from webapp.accounts.services import create_token
from webapp.api import revocation
from webapp.projects.models import AuditEntry
from webapp.runs.models import emit


@pytest.mark.parametrize(("body", "days"), [({}, 90), ({"days": 1}, 1), ({"days": 730}, 730)], ids=str)
def test_a_token_lasts_as_long_as_was_asked(api, body, days):
    ApiToken.objects.update(expires_at=timezone.now() + timedelta(days=731))
    created = api.create("tokens/", name="laptop", **body)
    token = ApiToken.objects.get(pk=created["id"])
    assert abs(token.expires_at - token.created_at - timedelta(days=days)) < timedelta(hours=1)
    assert created["token"][4:] not in f"{model_to_dict(token)}{token.digest}"


def test_a_token_never_outlives_the_one_that_made_it(api):
    parent = ApiToken.objects.get()
    created = api.create("tokens/", name="laptop", days=730)
    assert ApiToken.objects.get(pk=created["id"]).expires_at == parent.expires_at


@pytest.mark.parametrize("days", [0, -1, 731, 10**30, "soon"])
def test_an_impossible_lifetime_is_named(api, client, owner, days):
    assert list(api.post("tokens/", {"name": "laptop", "days": days}).json()) == ["days"]
    client.force_login(owner)
    page = client.post("/account/tokens/", {"name": "laptop", "days": days})
    assert (page.status_code, "from 1 to 730 days" in page.text) == (400, True)


def test_use_is_noted_and_an_expired_token_is_refused(api, client, owner):
    client.force_login(owner)
    assert ">Never<" in client.get("/account/").text
    assert api.results("tokens/")[0]["last_used_at"]
    ApiToken.objects.update(expires_at=timezone.now())
    assert api.get("runs/").status_code == 401
    page = client.get("/account/").text
    assert ">Expired<" in page and ">Never<" not in page


def test_making_and_revoking_a_token_is_audited(api):
    api.delete(f"tokens/{api.create('tokens/', name='laptop')['id']}/")
    entries = AuditEntry.objects.order_by("id").values_list("action", "record_name", "username")
    assert list(entries) == [("create", "laptop", "owner"), ("revoke", "laptop", "owner")]


@pytest.fixture
def watch(server, run, monkeypatch):
    monkeypatch.setattr(revocation, "CHECK_SECONDS", 0.1)
    return lambda headers, **options: connect(
        f"ws://{server}/ws/runs/{run.pk}/", additional_headers=headers, proxy=None, **options
    )


@pytest.fixture
def cookie(client, owner, settings):
    client.force_login(owner)
    return {"Cookie": client.cookies[settings.SESSION_COOKIE_NAME].OutputString(attrs=[])}


ENDINGS = {
    "token revoked": ("bearer", lambda: ApiToken.objects.filter(name="tests").delete()),
    "token expired": (
        "bearer",
        lambda: ApiToken.objects.filter(name="tests").update(expires_at=timezone.now()),
    ),
    "user deactivated": ("cookie", lambda: User.objects.filter(username="owner").update(is_active=False)),
    "signed out": ("cookie", lambda: Session.objects.all().delete()),
    "session expired": ("cookie", lambda: Session.objects.update(expire_date=timezone.now())),
    "password changed": ("cookie", lambda: User.objects.filter(username="owner").update(password="other")),
}


@pytest.mark.parametrize("ending", ENDINGS)
def test_a_socket_ends_with_its_credentials_and_others_go_on(watch, run, request, ending):
    credentials, end = ENDINGS[ending]
    other = create_token(User.objects.create(username="other", is_superuser=True), "other")[1]
    with (
        watch(request.getfixturevalue(credentials)) as ended,
        watch({"Authorization": f"Bearer {other}"}) as spared,
    ):
        assert ended.recv(30) == spared.recv(30)
        end()
        with pytest.raises(ConnectionClosed) as closed:
            while True:
                ended.recv(30)
        assert closed.value.rcvd.code == 4401
        emit(run.pk, ("step", {}))
        while json.loads(spared.recv(30))["type"] != "step":
            pass


def test_under_tls_a_plain_page_of_the_same_host_opens_no_socket(watch, cookie, server, settings):
    settings.SESSION_COOKIE_SECURE = True
    with watch(cookie, origin=f"https://{server}") as socket:
        assert socket.recv(30)
    with pytest.raises(InvalidStatus, match="403"), watch(cookie, origin=f"http://{server}"):
        pass
