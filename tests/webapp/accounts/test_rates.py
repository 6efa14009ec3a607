import pytest

import coppice
from webapp.accounts.models import User
from webapp.accounts.services import create_token
from webapp.broker import broker_client


def end_the_minute(*_):
    with broker_client() as broker:
        for key in broker.scan_iter("coppice:requests:*"):
            assert broker.ttl(key) >= 0
            broker.delete(key)


@pytest.fixture
def two_a_minute(db, settings):
    end_the_minute()
    settings.REQUESTS_PER_MINUTE = 2


def statuses(client, path, **options):
    return [client.get(path, **options).status_code for _ in range(3)]


def test_each_user_has_an_allowance_for_tokens_and_one_for_browsers(two_a_minute, api, client, owner):
    def by_new_token(user):
        return statuses(
            client, "/api/v1/tokens/", HTTP_AUTHORIZATION=f"Bearer {create_token(user, 'new')[1]}"
        )

    assert statuses(api, "runs/") == [200, 200, 429]
    assert by_new_token(owner) == [429] * 3
    assert by_new_token(User.objects.create(username="teammate")) == [200, 200, 429]
    client.force_login(owner)
    assert statuses(client, "/account/") == [200, 200, 429]
    for refusal in (api.get("runs/"), *map(client.get, ["/", "/admin/", "/api/v1/runs/"])):
        assert refusal.status_code == 429 and 1 <= int(refusal["Retry-After"]) <= 60
    assert client.get("/healthz?worker=optional").status_code == 200
    end_the_minute()
    assert api.get("runs/").status_code == 200


def test_zero_turns_the_limit_off(api, settings):
    settings.REQUESTS_PER_MINUTE = 0
    assert statuses(api, "runs/") == [200] * 3


def test_nothing_is_refused_while_the_broker_is_down(two_a_minute, broker_down, api, caplog):
    assert statuses(api, "tokens/") == [200] * 3
    assert "not limited while the broker is away" in caplog.text


def test_the_client_waits_and_sends_again(server, two_a_minute, owner, monkeypatch):
    waits = []
    monkeypatch.setattr("coppice.connection.pause", lambda seconds: (waits.append(seconds), end_the_minute()))
    with coppice.Client(f"http://{server}", create_token(owner, "cli")[1]) as client:
        uploads = [client.upload([{"text": "one"}, {"text": "two"}]) for _ in range(4)]
        assert client.request("GET", f"datasets/{uploads[2].id}/")["row_count"] == 2
        assert len(waits) == 2 and all(1 <= each <= 60 for each in waits)

        monkeypatch.setattr("coppice.connection.RATE_LIMIT_SECONDS", 0)
        with pytest.raises(coppice.ApiError, match="throttled"):
            [client.runs() for _ in range(3)]
