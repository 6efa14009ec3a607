"""The `openenv` provider's translations, and servers that misbehave. Real ones are in tests/upstream."""

import contextlib

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from rollouts.errors import CoppiceError, InvalidInput
from rollouts.providers.openenv.actions import ActionFormat, takes_tool_calls
from rollouts.providers.openenv.episode import Rejected
from rollouts.providers.openenv.observations import following
from rollouts.providers.openenv.seeds import seed_in, seed_rows
from rollouts.providers.upstream import OpenEnvConfig
from rollouts.schema import parse
from tests.support.scripted import play

TEXT, NUMBER = {"type": "string"}, {"type": "integer"}
KEY = "a-long-enough-key"
FIRST = {"type": "observation", "data": {"observation": {"text": "go"}}}
WON = {"type": "observation", "data": {"observation": {}, "reward": 1, "done": True}}
STATE = {"type": "state", "data": {}}


def config(**settings):
    return parse(OpenEnvConfig, {"url": "http://127.0.0.1:1", **settings})


def schema(*required, **fields):
    return {"properties": {"metadata": {"type": "object"}, **fields}, "required": list(required)}


@contextlib.asynccontextmanager
async def answering(*sessions):
    """A server that wants `KEY`. Each session gives its answers in turn, then hangs up."""
    waiting = list(sessions)

    async def handle(request):
        if request.headers.get("Authorization") != f"Bearer {KEY}":
            raise web.HTTPUnauthorized
        if request.path == "/schema":
            return web.json_response({"action": schema("text", text=TEXT)})
        socket = web.WebSocketResponse()
        await socket.prepare(request)
        for answer in waiting.pop(0):
            if (await socket.receive()).type == web.WSMsgType.TEXT:
                await socket.send_json(answer)
        await socket.close()
        return socket

    app = web.Application()
    app.router.add_get("/{path}", handle)
    async with TestServer(app, host="127.0.0.1") as server:
        yield {"kind": "openenv", "url": str(server.make_url("/")), "api_key_secret": "KEY"}


async def attempt(provider, **spec):
    (rollout,) = await play(lambda _: "red", size=1, provider=provider, **{"secrets": {"KEY": KEY}, **spec})
    return rollout


@pytest.mark.parametrize(
    ("action", "settings", "reply", "expected"),
    [
        (schema("code", code=TEXT, limit=NUMBER), {}, "<think>a</think>\n  x\n", {"code": "  x\n"}),
        (schema("code", code=TEXT), {}, "<think>a</think>x = '</think>'", {"code": "x = '</think>'"}),
        (schema(way={"type": "string", "enum": ["left"]}), {}, " left\n", {"way": "left"}),
        (schema(say={"anyOf": [TEXT, {"type": "null"}]}), {}, "7", {"say": "7"}),
        (schema("move", move=NUMBER), {"action_field": "move"}, " 7\n", {"move": 7}),
        (schema("move", move=NUMBER), {}, 'Not {"move": 1} but\n```json\n{"move": 2}\n```', {"move": 2}),
        (schema("say", say=TEXT), {"json_actions": True}, '{"say": "{}"}', {"say": "{}"}),
    ],
)
def test_a_reply_becomes_an_action(action, settings, reply, expected):
    assert not takes_tool_calls(action)
    assert ActionFormat(config(**settings), action).read(reply) == expected


@pytest.mark.parametrize("reply", ["", "[1]", '{"move": {"x": 1} "y": 2}', '{"a":' * 5000])
def test_a_reply_without_a_whole_object_is_rejected(reply):
    with pytest.raises(Rejected):
        ActionFormat(config(), schema("move", move=NUMBER)).read(reply)


@pytest.mark.parametrize(
    ("settings", "observation", "expected"),
    [
        ({}, {"out": "7", "err": "", "metadata": {"answer": 1}}, "7"),
        ({}, {"board": [0, 1], "score": 0}, "board: [0, 1]\nscore: 0"),
        ({"observation_field": "b"}, {"a": "x", "b": "y"}, "y"),
        ({"observation_template": "{{ a }}/{{ metadata.b }}"}, {"a": "x", "metadata": {"b": "y"}}, "x/y"),
        ({"max_result_chars": 2}, {"out": "long"}, "lo\n[cut after 2 characters]"),
        (
            {},
            {"messages": [{"role": role, "content": role} for role in ("user", "assistant", "user")]},
            "user",
        ),
    ],
)
def test_an_observation_becomes_a_message(settings, observation, expected):
    assert following(config(**settings), observation) == [{"role": "user", "content": expected}]


@pytest.mark.parametrize("settings", [{"observation_field": "b"}, {"observation_template": "{{ b }}"}])
def test_a_missing_field_names_those_there_are(settings):
    with pytest.raises(CoppiceError, match="fields are: a"):
        following(config(**settings), {"a": 1})


def test_addresses_are_normalised_or_refused():
    assert config(url="wss://localhost/space/ws/").url == "https://localhost/space"
    for url in ("localhost:8000", "http://me:key@localhost", "http://localhost:port"):
        with pytest.raises(InvalidInput, match="url"):
            config(url=url)


def test_held_out_seeds_are_apart():
    assert seed_rows(2, held_out=False) == [{"seed": 0}, {"seed": 1}]
    assert seed_rows(1, held_out=True) == [{"seed": 1_000_000_000}]


@pytest.mark.parametrize(
    ("given", "seed"), [(0, 0), (3.0, 3), ("3.0", 3), (" 41", 41), (-1, -1), ("-1", -1), (None, 9), ("", 9)]
)
def test_a_rows_seed_is_kept_however_it_is_written(given, seed):
    assert repr(seed_in({"seed": given}, 9)) == repr(seed)


@pytest.mark.parametrize("given", ["apple", 3.5, "3.5", True, [3], float("inf"), "9" * 5000])
def test_a_seed_that_is_no_whole_number_is_refused(given):
    with pytest.raises(CoppiceError, match="not a whole number"):
        seed_in({"seed": given}, 9)


async def test_steps_that_nearly_always_raise_are_reported_once():
    raised, notices = {"type": "error", "data": {"code": "EXECUTION_ERROR", "message": "no disk"}}, []
    async with answering([FIRST, *[raised] * 40, STATE]) as provider:
        rollout = await attempt(provider | {"max_turns": 40}, notices=notices)
    assert rollout.reward == 0 and ["no disk" in notice for notice in notices] == [True]


async def test_a_full_server_costs_no_retry():
    full = {"type": "error", "data": {"code": "CAPACITY_REACHED", "message": "full", "max_sessions": 1}}
    async with answering([full], [full], [FIRST, WON, STATE]) as provider:
        rollout = await attempt(provider, retries=0)
    assert rollout.reward == 1


@pytest.mark.parametrize(
    ("answers", "cause"),
    [
        ([FIRST], "connection to the OpenEnv server was lost"),
        ([FIRST, ["nonsense"]], "not in OpenEnv's protocol"),
        ([{"type": "error", "data": {"code": "FACTORY_ERROR", "message": "no disk"}}], "no disk"),
        ([WON], "over as soon as it was reset"),
    ],
)
async def test_a_servers_fault_is_retried_and_never_scored(answers, cause):
    async with answering(answers, answers, [FIRST, WON, STATE]) as provider:
        failed = await attempt(provider, retries=0)
        retried = await attempt(provider, retries=1, retry_seconds=0.01)
    assert failed.reward is None and cause in failed.error
    assert (retried.reward, retried.retries) == (1, 1)


async def test_opening_says_what_is_wrong():
    async with answering() as provider:
        with pytest.raises(CoppiceError, match="needs the environment's secret KEY"):
            await attempt(provider, secrets={})
        with pytest.raises(CoppiceError, match=r"status 401\. Check api_key_secret"):
            await attempt(provider, secrets={"KEY": "another-long-key"})
    with pytest.raises(CoppiceError, match="cannot be reached"):
        await attempt(provider)
