import gc
import json
import secrets
import socket as sockets
from contextlib import ExitStack

import pytest
from django.db import connection
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from tests.support.waiting import wait_until
from webapp.runs import consumers, feed
from webapp.runs.models import Run, emit

pytestmark = pytest.mark.usefixtures("server")


@pytest.fixture
def watch(server, run, bearer):
    """Opens sockets on a run that has one event so far."""
    run.events.filter(seq__gt=1).delete()
    Run.objects.filter(pk=run.pk).update(last_seq=1)

    def open_socket(path=f"/ws/runs/{run.pk}/", headers=bearer, query="", **options):
        return connect(f"ws://{server}{path}{query}", additional_headers=headers, proxy=None, **options)

    return open_socket


@pytest.fixture
def cookie(client, owner, settings):
    client.force_login(owner)
    name = settings.SESSION_COOKIE_NAME
    return {"Cookie": f"{name}={client.cookies[name].value}"}


def receive(socket):
    return json.loads(socket.recv(timeout=10))


@pytest.mark.parametrize(
    "options",
    [
        {"headers": {}},
        {"headers": {"Authorization": "Bearer wrong"}},
        {"path": "/ws/runs/999999/"},
        {"path": f"/ws/runs/{10**30}/"},
        {"path": "/ws/elsewhere/"},
        {"query": "?after=x"},
    ],
    ids=str,
)
def test_a_socket_is_refused(watch, options):
    with pytest.raises(InvalidStatus, match="403"), watch(**options):
        pass


def test_a_cookie_counts_only_on_our_own_pages(watch, cookie, server):
    with watch(headers=cookie, origin=f"http://{server}") as socket:
        assert receive(socket)["status"] == "queued"
    for origin in ("http://elsewhere.example", "http://127.0.0.1:1", "null"):
        with pytest.raises(InvalidStatus, match="403"), watch(headers=cookie, origin=origin):
            pass


def test_replay_joins_live_events_without_gap_or_repeat(watch, run):
    stored = 2 * feed.BATCH + 50
    emit(run.pk, *[("sample", {"text": "\0\ud800"})] * (stored - run.events.count()))
    with watch(query="?after=7") as socket:
        for _ in range(20):
            emit(run.pk, ("step", {}))
        events = [receive(socket) for _ in range(stored - 7 + 20)]
        with pytest.raises(TimeoutError):
            socket.recv(timeout=0.3)
    assert [event["seq"] for event in events] == list(range(8, stored + 21))
    assert events[0] == {"type": "sample", "seq": 8, "text": "\0\ud800"}


def test_a_wake_up_delivers_without_polling(watch, run, monkeypatch):
    monkeypatch.setattr(feed, "POLL_SECONDS", 600)
    with watch() as socket:
        for seq in range(1, 5):
            assert receive(socket)["seq"] == seq
            emit(run.pk, ("step", {}))


def test_polling_delivers_while_the_broker_is_down(watch, run, broker_down):
    with watch() as socket:
        assert receive(socket)["seq"] == 1
        emit(run.pk, ("step", {}))
        assert receive(socket)["seq"] == 2


def other_connections(column="pid"):
    others = "datname = current_database() AND backend_type = 'client backend' AND pid <> pg_backend_pid()"
    with connection.cursor() as cursor:
        cursor.execute(f"SELECT {column} FROM pg_stat_activity WHERE {others}")
        return len(cursor.fetchall())


def test_sockets_share_one_connection_and_leave_none(watch):
    before = other_connections()
    with ExitStack() as stack:
        for _ in range(8):
            assert receive(stack.enter_context(watch()))["seq"] == 1
        wait_until(lambda: other_connections() <= before + 1, 5, other_connections)
    wait_until(lambda: other_connections() <= before, 5, other_connections)


def test_a_socket_outlives_its_database_connection(watch, run):
    with watch() as socket:
        assert receive(socket)["seq"] == 1
        assert other_connections("pg_terminate_backend(pid)")
        emit(run.pk, ("step", {}))
        assert receive(socket)["seq"] == 2


def test_viewers_share_each_read(watch, run, monkeypatch):
    reads, read = [], feed._encoded

    def counted(*arguments):
        reads.extend(events := read(*arguments))
        return events

    with ExitStack() as stack:
        viewers = [stack.enter_context(watch()) for _ in range(10)]
        assert [receive(each)["seq"] for each in viewers] == [1] * 10
        monkeypatch.setattr(feed, "_encoded", counted)
        emit(run.pk, ("step", {}))
        assert [receive(each)["seq"] for each in viewers] == [2] * 10
    assert [event.seq for event in reads] == [2]


@pytest.fixture
def stuck(watch, server):
    """A viewer that reads no more than a few kilobytes until it is asked to."""
    narrow = sockets.socket()
    narrow.setsockopt(sockets.SOL_SOCKET, sockets.SO_RCVBUF, 2**16)
    narrow.connect(("127.0.0.1", int(server.split(":")[1])))
    with watch(sock=narrow, max_queue=1, compression=None, ping_interval=None, close_timeout=0.1) as socket:
        assert receive(socket)["seq"] == 1
        yield socket


def flood(run, viewer):
    """Far more than the buffers of a connection hold. The viewer gets each part before the next is stored."""
    for _ in range(12):
        emit(run.pk, *[("sample", {"text": secrets.token_hex(2**16)})] * 10)
        last = [receive(viewer)["seq"] for _ in range(10)][-1]
    return last


def test_a_stuck_viewer_holds_up_nobody_and_has_nothing_queued(watch, run, monkeypatch, request):
    monkeypatch.setattr(feed, "RECENT", 20)
    monkeypatch.setattr(feed, "BATCH", 10)
    stuck = request.getfixturevalue("stuck")
    with watch(query="?after=1", compression=None) as lively:
        last = flood(run, lively)
        gc.collect()
        held = {
            each.seq for each in gc.get_objects() if type(each) is feed.Encoded and len(each.text) > 2**16
        }
    assert last == 121
    assert min(held) < last - feed.RECENT, "the viewer never got stuck"
    assert len(held) <= feed.RECENT + 3 * feed.BATCH
    assert [receive(stuck)["seq"] for _ in range(120)] == list(range(2, 122))


def test_a_viewer_that_stays_stuck_is_left(watch, run, stuck, monkeypatch):
    monkeypatch.setattr(consumers, "MAX_SEND_SECONDS", 0.2)
    emit(run.pk, *[("sample", {"text": secrets.token_hex(2**16)})] * 120)
    wait_until(lambda: not feed._feeds, 60, "the viewer is still served")
