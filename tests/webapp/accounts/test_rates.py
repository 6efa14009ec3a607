from contextlib import closing

import pytest

from webapp.accounts.models import User
from webapp.accounts.services import create_token
from webapp.broker import broker_client
from webapp.cli import client as cli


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


def test_the_command_line_waits_and_sends_again(server, two_a_minute, owner, monkeypatch, tmp_path):
    class Clock:
        waits = []

        def sleep(self, seconds):
            self.waits.append(seconds)
            end_the_minute()

    monkeypatch.setattr("tenacity.nap.time", Clock())
    (file := tmp_path / "rows.csv").write_text("text\none\ntwo\n")
    with closing(cli.Client(f"http://{server}", create_token(owner, "cli")[1], use_proxy=False)) as client:
        uploads = [client.upload(file, "rows", None) for _ in range(4)]
        with client.download(f"datasets/{uploads[2]}/", {}) as response:
            assert b'"row_count":2' in response.read()
        assert len(Clock.waits) == 2 and all(1 <= each <= 60 for each in Clock.waits)

        monkeypatch.setattr(cli, "RATE_LIMIT_SECONDS", 0)
        with pytest.raises(cli.Refused, match="throttled"):
            [client.results("runs/") for _ in range(3)]
