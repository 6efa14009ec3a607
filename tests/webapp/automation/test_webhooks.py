import socket
import threading
import time
from datetime import timedelta

import pytest
from django.db import connection
from django.test.utils import CaptureQueriesContext
from django.utils import timezone

from tests.support.receiver import receiving
from tests.support.waiting import wait_until
from webapp.automation.models import Delivery, Webhook
from webapp.automation.webhooks import sending
from webapp.automation.webhooks.collecting import collect
from webapp.automation.webhooks.signing import signed_headers
from webapp.execution.sweeper import sweep
from webapp.runs.models import emit
from webapp.runs.services import stop_run

FINDING = {"kind": "flat", "title": "Most groups are flat", "text": "a\0<b>\ud800", "advice": "", "step": 3}


@pytest.fixture
def hook(api, receiver):
    return api.create("webhooks/", name="CI", url=receiver.url)


@pytest.fixture
def no_connections(monkeypatch):
    """Fails the test if a name is looked up or a connection is begun. Postgres is reached through libpq."""
    tried = []

    def refuse(*arguments, **_):
        tried.append(arguments)
        raise OSError("No connection may be made in this test.")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    yield
    assert not tried


def deliver(*, now=False):
    """One round of the dispatcher, on this thread. With `now`, retries do not wait for their time."""
    collect()
    if now:
        Delivery.objects.filter(status="pending").update(next_attempt_at=timezone.now())
    for webhook in Webhook.objects.all():
        while sending.send_next(webhook.pk):
            pass


def test_the_signature_of_the_specifications_example():
    secret, message_id = "whsec_MfKQ9r8GKYqrTwjUPD8ILPZIo2LaLaSw", "msg_p5jXN8AQM9LWM0D4loKWxJek"
    headers = signed_headers(secret, message_id, 1614265330, '{"test": 2432232314}')
    assert headers["webhook-signature"] == "v1,g0hM9SsE+OTPJTGt/tmIKtSyZlE3uFJELVlNIOLJ1OE="


def test_a_finding_and_the_end_are_each_sent_once(api, hook, receiver, run):
    emit(run.pk, ("finding", FINDING))
    stopped = stop_run(run)
    deliver()
    stopped.add_notice("It announces its status again.")
    deliver()
    finding, end = receiver.verified(hook["secret"])
    assert (finding["type"], finding["data"]["finding"]) == ("run.finding", FINDING)
    assert (end["type"], end["data"]["run"]["id"], end["data"]["summary"]) == (
        "run.stopped",
        run.pk,
        "A run stopped",
    )
    logged = api.results("webhook-deliveries/", webhook=hook["id"], status="succeeded")
    assert [each["payload"] for each in logged] == [end, finding]


def test_only_what_was_asked_for_is_sent(api, receiver, run):
    emit(run.pk, ("finding", {**FINDING, "title": "Before there was a webhook"}))
    elsewhere = api.create("projects/", name="elsewhere")["id"]
    wanted = api.create(
        "webhooks/", name="a", url=receiver.url, events=["run.finding"], project=run.project_id
    )
    for fields in ({"events": ["run.failed"]}, {"project": elsewhere}, {"enabled": False}):
        api.create("webhooks/", name="b", url=receiver.url, **fields)
    emit(run.pk, ("finding", FINDING))
    stop_run(run)
    deliver()
    assert [each["data"]["finding"] for each in receiver.verified(wanted["secret"])] == [FINDING]


def test_the_secret_is_shown_once_sealed_and_replaceable(api, hook, receiver, client, owner):
    client.force_login(owner)
    path = f"webhooks/{hook['id']}/"
    pages = [
        client.get(page).text for page in (f"/{path}", f"/admin/automation/webhook/{hook['id']}/change/")
    ]
    for text in (api.get(path).text, api.get("webhooks/").text, *pages):
        assert "CI" in text and "whsec_" not in text and "gAAAA" not in text
    assert hook["secret"][6:] not in str(Webhook.objects.values().get())
    secret = api.post(f"{path}secret/").json()["secret"]
    api.create(f"{path}test/")
    assert secret != hook["secret"] and not receiver.requests
    deliver()
    assert receiver.verified(secret)[0]["type"] == "webhook.test"


def test_retries_back_off_and_end(api, hook, receiver, run):
    receiver.answers = [500] * sending.MAX_TRIES
    stop_run(run)
    for seconds in sending.RETRY_SECONDS:
        deliver(now=True)
        assert (Delivery.objects.get().next_attempt_at - timezone.now()).total_seconds() == pytest.approx(
            seconds, abs=3
        )
    deliver(now=True)
    deliver(now=True)
    (failed,) = api.results("webhook-deliveries/", status="failed")
    assert [each["status_code"] for each in failed["attempts"]] == [500] * 8
    assert [api.post(f"webhook-deliveries/{failed['id']}/resend/").status_code for _ in range(2)] == [
        200,
        409,
    ]
    deliver()
    assert Delivery.objects.get().status == "succeeded"
    assert [headers["webhook-id"] for headers, _ in receiver.requests] == [failed["message_id"]] * 9


def test_a_sender_that_dies_loses_nothing(hook, receiver, run, monkeypatch):
    stop_run(run)
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(sending, "_attempt", lambda _: 1 / 0)
        deliver()
    deliver()
    assert not receiver.requests, "The claim has yet to lapse."
    assert Delivery.objects.get().next_attempt_at <= timezone.now() + timedelta(minutes=1)
    deliver(now=True)
    assert len(receiver.verified(hook["secret"])) == 1


@pytest.mark.parametrize(
    ("answer", "error"), [(307, "Redirects are not followed"), ("trickle", "no answer within 1 s")]
)
def test_a_bad_answer_is_logged(api, hook, receiver, monkeypatch, answer, error):
    monkeypatch.setattr(sending, "DEADLINE_SECONDS", 1 if answer == "trickle" else 10)
    receiver.answers = [answer]
    queued = api.create(f"webhooks/{hook['id']}/test/")
    deliver()
    logged = api.get(f"webhook-deliveries/{queued['id']}/").json()
    assert (logged["status"], len(receiver.requests)) == ("failed", 1)
    assert error in logged["attempts"][0]["error"]


def test_410_turns_the_webhook_off(api, hook, receiver, run):
    receiver.answers = [410]
    emit(run.pk, ("finding", FINDING), ("finding", FINDING))
    deliver()
    assert [each["status"] for each in api.results("webhook-deliveries/")] == ["failed", "failed"]
    assert (len(receiver.requests), api.results("webhooks/")[0]["enabled"]) == (1, False)
    assert api.patch(f"webhooks/{hook['id']}/", {"enabled": True}).json()["enabled"]


def test_only_listed_hosts_are_taken(api, settings, no_connections):
    settings.WEBHOOK_HOSTS = ["CI.invalid", "one.invalid:443", "[::1]:9"]
    for url in (
        "https://ci.invalid/a?b=c",
        "http://Ci.Invalid:81",
        "https://one.invalid/",
        "http://[::1]:9/",
    ):
        created = api.create("webhooks/", name="n", url=url)
    for url in (
        *("http://one.invalid/", "https://sub.ci.invalid/", "https://ci.invalid.other.invalid/"),
        *(
            "https://ci.invalid@other.invalid/",
            "https://u:p@ci.invalid/",
            "https://other.invalid/#ci.invalid",
        ),
        *(
            "ftp://ci.invalid/",
            "ci.invalid",
            "https://ci.invalid:99999/",
            "https://ci.invalid/\na",
            "http://[",
        ),
        *("http://xn--/", "https://ci.invalid/" + "a" * 2000),
    ):
        for refusal in (
            api.post("webhooks/", {"name": "n", "url": url}),
            api.patch(f"webhooks/{created['id']}/", {"url": url}),
        ):
            assert (refusal.status_code, list(refusal.json())) == (400, ["url"]), url


@pytest.mark.parametrize(
    ("setting", "value", "named"),
    [("WEBHOOK_HOSTS", ["ci.invalid"], "COPPICE_WEBHOOK_HOSTS"), ("ENCRYPTION_KEY", "new", "ENCRYPTION_KEY")],
)
def test_a_change_of_settings_stops_what_was_queued(
    api, hook, settings, no_connections, setting, value, named
):
    api.create(f"webhooks/{hook['id']}/test/")
    setattr(settings, setting, value)
    deliver()
    assert named in Delivery.objects.get(status="failed").attempts[0]["error"]


def test_a_stuck_receiver_holds_up_neither_the_sweeper_nor_others(
    transactional_db, api, receiver, run, settings
):
    def dispatchers():
        return [each for each in threading.enumerate() if each.name.startswith("webhooks")]

    with receiving() as stuck:
        settings.WEBHOOK_HOSTS, stuck.answers = [stuck.host, receiver.host], ["trickle"]
        for each in (stuck, receiver):
            api.create("webhooks/", name="n", url=each.url)
        stop_run(run)
        began = time.monotonic()
        sweep()
        wait_until(lambda: stuck.requests and Delivery.objects.filter(status="succeeded"), 8, "none was sent")
        sweep()
        assert time.monotonic() - began < sending.DEADLINE_SECONDS and dispatchers()
    wait_until(lambda: not dispatchers(), 15, "a dispatcher is still at work")
    assert (len(stuck.requests), len(receiver.requests)) == (1, 1)


def test_the_pages_do_it_all(client, owner, receiver):
    client.force_login(owner)
    typed = {"name": "<b>CI</b>", "url": receiver.url, "events": ["run.failed"]}
    refused = client.post("/webhooks/", {**typed, "url": "https://other.invalid/", "events": []})
    assert refused.status_code == 400
    assert all(
        text in refused.text for text in ("COPPICE_WEBHOOK_HOSTS", "Choose one or more", "&lt;b&gt;CI")
    )
    secret = client.post("/webhooks/", typed).context["secret"]
    page = f"/webhooks/{Webhook.objects.get().pk}/"
    assert 'hx-trigger="every ' in client.post(f"{page}test/", follow=True).text
    deliver()
    assert "It answered 204." in client.get(page).text
    client.post(f"/webhooks/deliveries/{Delivery.objects.get().pk}/resend/")
    deliver()
    assert len(receiver.verified(secret)) == 2
    client.post(page, {**typed, "events": ["run.finding"]})
    client.post(f"{page}switch/", {"to": "off"})
    assert Webhook.objects.values_list("events", "enabled_at").get() == (["run.finding"], None)
    assert client.post(f"{page}secret/").context["secret"] != secret
    assert "Add your first webhook" in client.post(f"{page}delete/", follow=True).text


def test_without_hosts_the_page_says_what_to_do(client, owner, settings):
    settings.WEBHOOK_HOSTS = []
    client.force_login(owner)
    assert "No host may receive webhooks yet" in client.get("/webhooks/").text


def test_lists_make_no_query_for_each_row(api, hook, client, owner, receiver, run):
    def counts():
        api.create(f"webhooks/{hook['id']}/test/")
        api.create("webhooks/", name="more", url=receiver.url, project=run.project_id)
        with CaptureQueriesContext(connection) as queries:
            for path in (
                "/webhooks/",
                f"/webhooks/{hook['id']}/",
                "/api/v1/webhooks/",
                "/api/v1/webhook-deliveries/",
            ):
                assert client.get(path).status_code == 200
        return len(queries)

    client.force_login(owner)
    assert counts() == counts()
