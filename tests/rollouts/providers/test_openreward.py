"""Against a small server of the protocol that can misbehave. tests/upstream has the real ones."""

import asyncio
import json

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from rollouts.collection.mixture import Source, open_mixture
from rollouts.environment import EnvironmentSpec
from rollouts.errors import CoppiceError, InfrastructureError
from rollouts.providers.openreward import session
from rollouts.providers.openreward.events import joined_result
from rollouts.schema import parse
from tests.support.scripted import TOKENIZER, play

SPECS = {"learn": [{"answer": f"answer-{n}"} for n in range(300)], "exam": [{"answer": "exam"}]}


def act(**arguments):
    return f"<tool_call>{json.dumps({'name': 'act', 'arguments': arguments})}</tool_call>"


class Server:
    """Its one tool answers with whatever its arguments say."""

    def __init__(self):
        self.requests, self.sessions, self.by_index_only = [], set(), False
        self.terminal_tool = None

    def sent(self, route):
        return [body for each, body, _ in self.requests if each == route]

    async def handle(self, request):
        route, body = request.path.rpartition("/")[2], await request.json() if request.body_exists else None
        self.requests.append((route, body, request.headers))
        match route:
            case "list_environments":
                return web.json_response(["game"])
            case "splits":
                return web.json_response(
                    [{"name": "exam", "type": "test"}, {"name": "learn", "type": "train"}]
                )
            case "num_tasks":
                return web.json_response({"num_tasks": len(SPECS[body["split"]])})
            case "tasks" if self.by_index_only:
                return web.Response(status=400)
            case "tasks" | "task_range":
                return web.json_response(
                    {"tasks": SPECS[body["split"]][body.get("start") : body.get("stop")]}
                )
            case "tools":
                return web.json_response(
                    {
                        "tools": [{"name": "act", "description": "", "input_schema": None}],
                        "terminal_tool": self.terminal_tool,
                    }
                )
            case "prompt":
                return web.json_response([{"type": "text", "text": "Act."}, {"type": "image", "data": "AA"}])
            case "create":
                self.sessions.add(request.headers["X-Session-ID"])
            case "delete":
                self.sessions.remove(request.headers["X-Session-ID"])
            case "call":
                return await self.call(**body["input"])
            case "task_tools":
                return web.Response(status=404)
        return web.json_response({})

    async def call(self, wait=0, event="end", status=200, reject=None, **output):
        await asyncio.sleep(wait)
        result = {"ok": False, "error": reject} if reject else {"output": {"blocks": [], **output}}
        return web.Response(text=f"event: {event}\r\ndata: {json.dumps(result)}\r\n\r\n", status=status)


@pytest.fixture
async def server():
    served, app = Server(), web.Application()
    app.router.add_route("*", "/{path:.*}", served.handle)
    async with TestServer(app) as running:
        served.provider = {"kind": "openreward", "url": str(running.make_url("/"))}
        yield served
    assert not served.sessions


async def episode(server, replies, *, provider=None, **spec):
    spec = {"prompt": None, "retries": 0, **spec}
    (rollout,) = await play(replies, size=1, provider=server.provider | (provider or {}), **spec)
    return rollout


def opened(provider):
    return open_mixture([Source("game", parse(EnvironmentSpec, {"provider": provider}))], None)


def test_chunks_are_joined_without_trimming():
    stream = ": ping\r\n\r\nevent: task_id\r\ndata: 1\r\n\r\n"
    stream += "event: chunk\r\ndata: a\u2028 \r\n\r\nevent: end\ndata:  b\n\n"
    assert joined_result(stream) == "a\u2028  b"
    with pytest.raises(InfrastructureError, match="broke off"):
        joined_result(stream[:-1])


async def test_the_last_reward_counts_and_nothing_follows_finished(server):
    rollout = await episode(server, [act(reward=0.9), act(reward=0.2), act(finished=True) + act(reward=1)])
    assert (rollout.reward, rollout.stop_reason) == (0.2, "stop")
    assert (rollout.info["rewards"], rollout.info["finished"]) == ([0.9, 0.2], True)
    assert len(server.sent("call")) == 3


@pytest.mark.parametrize("default", [0.0, -1.0, None])
async def test_a_rollout_that_earned_no_reward_gets_the_default(server, default):
    rollout = await episode(server, ["I would rather not."], provider={"default_reward": default})
    assert (rollout.reward, rollout.error) == (default, None)


async def test_the_spec_reaches_the_server_and_not_the_model(server):
    row = {"answer": "marmalade", "level": 3}
    rollout = await episode(
        server, ["no"], row=row, hidden_columns=["answer"], prompt={"system": "Be brief."}
    )
    assert server.sent("create") == [{"env_name": "game", "task_spec": row}]
    assert [message["content"] for message in rollout.messages] == [
        "Be brief.",
        "Act.\n[image left out]",
        "no",
    ]
    assert "marmalade" not in TOKENIZER.decode(rollout.calls[0].prompt_ids)


async def test_the_model_is_told_of_its_bad_calls_and_scored(server):
    unknown = '<tool_call>{"name": "cheat"}</tool_call>'
    replies = [
        unknown,
        "<tool_call>{</tool_call>",
        act(reject="number is missing"),
        act(reward=1, finished=True),
    ]
    rollout = await episode(server, replies)
    told = [message["content"] for message in rollout.messages if message["role"] == "tool"]
    assert "no tool named 'cheat'" in told[0] and told[1].startswith("Error")
    assert told[2] == "Error: number is missing"
    assert (rollout.reward, len(server.sent("call"))) == (1, 2)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ({"event": "error"}, "raised an exception"),
        ({"event": "chunk"}, "broke off"),
        ({"status": 502}, "with 502"),
        ({"blocks": 7}, "does not follow"),
        ({"wait": 1.5}, "within 1 s"),
    ],
)
async def test_a_fault_of_the_server_is_never_scored(server, fault, cause):
    rollout = await episode(
        server, [act(reward=1), act(**fault)], provider={"timeout": 1, "on_exception": "retry"}
    )
    assert (rollout.reward, rollout.stop_reason) == (None, "error")
    assert cause in rollout.error


async def test_by_default_an_exception_in_a_tool_is_told_and_scored(server):
    rollout = await episode(server, [act(event="error"), act(reward=1, finished=True)])
    assert rollout.reward == 1 and rollout.messages[2]["content"].startswith("Error: ")


async def test_an_exception_in_the_grader_of_a_final_answer_is_never_scored(server):
    server.terminal_tool = {"name": "grade", "arg": "event"}
    rollout = await episode(server, ["error"])
    assert rollout.reward is None and "raised an exception" in rollout.error


@pytest.mark.parametrize(("calls", "count"), [(act(event="error") * 2, 1), (act(event="error") + act(), 0)])
async def test_tools_that_nearly_always_raise_are_reported_once(server, calls, count):
    notices = []
    await play(
        [calls] * 30,
        provider=server.provider | {"max_turns": 1},
        prompt=None,
        notices=notices,
        max_concurrency=1,
    )
    assert ["on_exception: retry" in notice for notice in notices] == [True] * count + [False]
    assert "[image left out]" in notices[-1]  # The server's prompt has one.


async def test_a_stored_task_is_played_by_a_provider_that_did_not_discover_it(server):
    async with opened(server.provider) as mixture:
        row = json.loads(json.dumps(mixture.members[0].tasks.rows[7]))
    rollout = await episode(server, [act(reward=1, finished=True)], row=row)
    assert (rollout.reward, server.sent("create")[0]["task_spec"]) == (1, SPECS["learn"][7])


async def test_a_session_is_pinged_and_is_deleted_when_its_rollout_is_cancelled(server, monkeypatch):
    monkeypatch.setattr(session, "PING_SECONDS", 0.05)
    rollout = await episode(server, [act(wait=1)], rollout_timeout=0.6)
    assert rollout.stop_reason == "timeout"
    assert server.sent("ping") and server.sent("delete")


async def test_only_the_named_secrets_are_sent(server):
    secrets = {"KEY": "key-of-the-server", "GRADER": "key-of-the-grader", "OTHER": "not-for-the-server"}
    provider = {"api_key_secret": "KEY", "session_secrets": ["GRADER"]}
    await episode(server, ["no"], provider=provider, secrets=secrets)
    assert {headers["X-API-Key"] for *_, headers in server.requests} == {secrets["KEY"]}
    assert server.sent("create")[0]["secrets"] == {"GRADER": secrets["GRADER"]}


@pytest.mark.parametrize(("by_index_only", "limit"), [(False, 300), (True, 300), (False, 270)])
async def test_tasks_are_discovered(server, by_index_only, limit):
    server.by_index_only = by_index_only
    async with opened(server.provider | {"max_tasks": limit}) as mixture:
        (member,) = mixture.members
        assert (member.tasks.rows, member.held_out.rows) == (SPECS["learn"][:limit], SPECS["exam"])
        assert (
            "exam (1 tasks), learn (300 tasks). Its tools are: act." in await member.runner.provider.check()
        )


@pytest.mark.parametrize(
    ("mistake", "advice"),
    [
        ({"environment": "chess"}, "server has: game"),
        ({"split": "train"}, "It has: exam, learn"),
        ({"api_key_secret": "KEY"}, "secret KEY"),
    ],
)
async def test_a_wrong_setting_is_explained_at_the_start(server, mistake, advice):
    with pytest.raises(CoppiceError, match=advice):
        async with opened(server.provider | mistake):
            pass


async def test_a_server_that_is_down_is_named_at_the_start():
    async with TestServer(web.Application()) as stopped:
        url = str(stopped.make_url("")).rstrip("/")
    with pytest.raises(CoppiceError, match=f"{url} cannot be reached"):
        async with opened({"kind": "openreward", "url": url}):
            pass
