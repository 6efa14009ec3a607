import pytest

import coppice
from coppice.discovery import connect
from webapp.local.locks import published_url, sole_server


def test_a_launch_is_repeated_under_one_key_and_other_writes_are_not(desk, client, run, pauses):
    desk.mishaps = {"runs": ["hang up", 503, 429], "stop": ["hang up"]}
    client.launch(1, {"model": "m"})
    keys = [headers["Idempotency-Key"] for path, headers in desk.requests if path.endswith("/runs/")]
    assert len(keys) == 4 and len(set(keys)) == 1 and keys[0]
    assert pauses[1:] == [7, 7]
    with pytest.raises(coppice.Unreachable):
        run.stop()


def test_an_outage_is_outlasted_only_after_a_first_answer_and_not_for_ever(desk):
    desk.mishaps = {"1": [503, None, *[502] * 100]}
    with coppice.Client(desk.url, "token", patience=0.05) as client:
        with pytest.raises(coppice.Unreachable, match=r"503 Service Unavailable\.$"):
            client.run(1)
        run = client.run(1)
        with pytest.raises(coppice.Unreachable, match=r"tried for 0\.05 s"):
            run.refresh()


def test_the_homes_instance_is_found_only_while_it_is_up(tmp_path, monkeypatch):
    monkeypatch.setenv("COPPICE_HOME", str(tmp_path))
    monkeypatch.delenv("COPPICE_URL", raising=False)
    with sole_server(tmp_path), published_url(tmp_path, url := "http://127.0.0.1:8000"):
        assert connect(None, "token", patience=0).url == url
    (tmp_path / "url").write_text(url)  # As `kill -9` leaves it.
    with pytest.raises(coppice.CoppiceError, match="No instance is up"):
        coppice.Client()
