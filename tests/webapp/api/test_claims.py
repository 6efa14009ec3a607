"""The two ends of the claims, through the real broker."""

import asyncio
import secrets
from contextlib import suppress
from types import SimpleNamespace

import httpx
import pytest

from webapp.claims import desk, relay, requests, wire
from webapp.claims.wire import ClaimId


@pytest.fixture
async def run(monkeypatch, django_db_modify_db_settings):
    for module in (desk, requests):
        monkeypatch.setattr(module, "BEAT_SECONDS", 1)
    async with wire.connect() as broker:
        monkeypatch.setattr(requests, "_broker", lambda *_: broker)
        yield SimpleNamespace(job_id=secrets.randbelow(10**17), broker=broker)


async def test_an_agent_that_is_chosen_as_its_wait_ends_gets_its_task(run):
    async def chosen_meanwhile():
        channel = await run.broker.lpop(wire.Names(run.job_id).of("waiting"))
        for fields in ({}, {"id": "a claim"}):
            assert await run.broker.publish(channel, wire.packed(fields))
        return True

    assert await requests.wait_for_claim(run.job_id, chosen_meanwhile) == {"id": "a claim"}


async def test_a_desk_shows_that_it_is_there_while_the_database_keeps_it_waiting(run, monkeypatch):
    monkeypatch.setattr(desk.BrokerDesk, "_show", lambda *_: asyncio.Event().wait())
    async with asyncio.timeout(20), desk.open_desk(run, "an environment") as opened:
        for _ in range(2):
            while not await run.broker.delete(opened.alive_key):
                await asyncio.sleep(0.02)


async def test_a_desk_closes_though_the_brokers_client_swallows_the_cancellation(run, monkeypatch):
    popping, calls = asyncio.Event(), []

    async def swallowing(*_):
        calls.append(popping.set())
        assert len(calls) == 1
        with suppress(asyncio.CancelledError):
            await asyncio.Event().wait()

    monkeypatch.setattr(desk.BrokerDesk, "_show", lambda *_: asyncio.Event().wait())
    monkeypatch.setattr(desk.BrokerDesk, "_pop", swallowing)
    async with asyncio.timeout(20), desk.open_desk(run, "an environment") as opened:
        await popping.wait()
    assert await run.broker.exists(opened.alive_key)


async def test_the_relay_takes_no_more_from_a_call_that_says_it_is_an_upload(monkeypatch):
    monkeypatch.setattr(relay, "MAX_BODY_BYTES", 100)
    claim = ClaimId(1, "a" * 12, "b" * 32)
    async with httpx.AsyncClient(transport=httpx.ASGITransport(relay.relay), base_url="http://test") as http:
        path, key = f"{relay.base_path(claim)}/chat/completions", {"x-api-key": claim.key}
        response = await http.post(path, headers=key, files={"file": b"x" * 101})
    assert (response.status_code, response.json()["error"]["code"]) == (413, "request_too_large")


async def test_a_connection_that_is_used_again_hears_only_its_own_answer_and_outlasts_being_cut(run):
    async with requests.open_line(run.job_id) as first:
        assert await run.broker.publish(first.channel, wire.packed({"for": "the first"}))
    for is_cut in (False, True):
        if is_cut:
            (subscription,) = requests._idle_subscriptions(run.broker)
            subscription.connection._writer.transport.abort()
        async with requests.open_line(run.job_id) as line:
            assert not await run.broker.publish(first.channel, b"")
            assert await run.broker.publish(line.channel, wire.packed({"is_cut": is_cut}))
            assert await line.hear() == ({"is_cut": is_cut}, b"")


async def test_a_task_with_large_images_reaches_its_agent(run):
    """The broker would drop a subscriber that was sent so much."""
    fields = {"task": {"picture": "x" * 40 * 2**20}}
    async with requests.open_line(run.job_id) as line:
        assert await desk.BrokerDesk(run.broker, run, "an environment")._say(line.channel, fields)
        assert await requests._offer(line) == fields
