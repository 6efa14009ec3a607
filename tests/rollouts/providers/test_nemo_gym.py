"""Against a stand-in for a running Gym agent. tests/upstream has the real servers."""

import asyncio
import json
import sys

import pytest
from aiohttp import ClientSession, web
from aiohttp.test_utils import TestServer

from rollouts.environment import EnvironmentSpec
from rollouts.errors import CoppiceError, InvalidInput
from rollouts.schema import parse
from tests.support.scripted import play, scripted_sampler
from tests.upstream.environments import free_port

KEY = "a-key-that-the-user-chose"
ROW = {"responses_create_params": {"input": "Count."}}


class Agent:
    """Asks the model each of the row's `questions`, then answers with the row's `verdict`."""

    def __init__(self, gateway):
        self.gateway, self.rows = gateway, []

    async def run(self, request):
        row = await request.json()
        self.rows.append((request.match_info["agent"], row))
        async with ClientSession(headers={"Authorization": f"Bearer {KEY}"}) as http:
            for question in row.get("questions", [{}]):
                answer = await http.post(self.gateway, json=row["responses_create_params"] | question)
                if not answer.ok and not row.get("carry_on"):
                    return web.json_response(await answer.text(), status=500)
        await asyncio.sleep(row.get("wait", 0))
        return web.json_response(row | {"reward": 0} | row.get("verdict", {}), status=row.get("status", 200))

    async def play(self, row=None, provider=None, context_length=4096, **spec):
        (rollout,) = await play(
            None,
            size=1,
            row=ROW | (row or {}),
            sampler=scripted_sampler(lambda _: "three", context_length=context_length),
            provider={"kind": "nemo_gym", "url": f"{self.url}main", "gateway_key_secret": "GYM"}
            | (provider or {}),
            **{"secrets": {"GYM": KEY}, "prompt": None, "retries": 0, **spec},
        )
        return rollout


@pytest.fixture
async def agent(monkeypatch):
    address = f"127.0.0.1:{free_port()}"
    monkeypatch.setenv("COPPICE_GATEWAY_BIND", address)
    served, app = Agent(f"http://{address}/v1/responses"), web.Application()
    app.router.add_post("/{agent}/run", served.run)
    async with TestServer(app) as running:
        served.url = str(running.make_url("/"))
        yield served


async def test_every_trace_trains_and_the_verifiers_fields_are_kept(agent):
    verdict = {"reward": 0.5, "reward_components": {"style": 1}, "response": {"output": []}}
    rollout = await agent.play({"questions": [{}, {"input": "Something else."}], "verdict": verdict})
    assert [(call.parent, call.trained) for call in rollout.calls] == [(None, True), (None, True)]
    assert (rollout.reward, rollout.info) == (0.5, {"reward_components": {"style": 1}})


@pytest.mark.parametrize(
    ("verdict", "reward", "stop_reason"),
    [
        ({}, 0, "stop"),
        ({"mask_sample": True, "reward": 1}, None, "error"),
        ({"instance_config": {"mask_sample": True}}, None, "error"),
        ({"_ng_failure_class": "judge_failed"}, None, "error"),
        ({"failure_kind": "provider_oom_killed"}, None, "error"),
        ({"failure_kind": "provider_oom_killed", "reward": 1}, 1, "stop"),
        ({"failure_kind": "session_release_failed"}, 0, "stop"),
        ({"failure_kind": "agent_timeout", "mask_sample": True}, 0, "agent_timeout"),
        ({"reward": None}, None, "error"),
        ({"reward": float("nan")}, None, "error"),
    ],
)
async def test_only_the_models_own_faults_are_scored(agent, verdict, reward, stop_reason):
    rollout = await agent.play({"verdict": verdict})
    assert (rollout.reward, rollout.stop_reason) == (reward, stop_reason)


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"status": 500}, "answered with 500"),
        ({"questions": []}, "before the model had answered"),
        ({"wait": 1.5}, "neither called the model nor answered"),
    ],
)
async def test_a_broken_agent_leaves_the_rollout_unscored(agent, row, cause):
    rollout = await agent.play(row, {"idle_timeout": 0.4} if "wait" in row else {})
    assert rollout.reward is None and cause in rollout.error


async def test_an_agent_that_crashes_on_a_full_context_scores_zero(agent):
    rollout = await agent.play({"questions": [{}, {"input": "long " * 100}]}, context_length=100)
    assert (rollout.reward, rollout.stop_reason, len(rollout.calls)) == (0, "context_full", 1)


async def test_a_verifier_that_crashes_after_a_full_context_gives_no_zero(agent):
    row = {"questions": [{}, {"input": "long " * 100}], "carry_on": True, "status": 500}
    rollout = await agent.play(row, context_length=100)
    assert (rollout.reward, rollout.stop_reason) == (None, "error")


async def test_a_side_call_does_not_hide_a_full_context(agent):
    row = {"questions": [{}, {"input": "long " * 100}, {"input": "A title?"}], "carry_on": True}
    rollout = await agent.play(row, context_length=100, train_calls={"skip_containing": ["title"]})
    assert (rollout.reward, rollout.stop_reason, len(rollout.calls)) == (0, "context_full", 2)


@pytest.mark.parametrize("carry_on", [False, True])
async def test_an_agent_that_ends_at_a_refusal_is_no_zero(agent, carry_on):
    rollout = await agent.play({"questions": [{}, {"background": True}], "carry_on": carry_on})
    assert rollout.reward is None and "refused the agent's call: background" in rollout.error


async def test_agent_ref_routes_rows(agent):
    provider = {"agent_urls": {"maths": f"{agent.url}maths"}}
    for row in (
        {},
        {"agent_ref": {"name": "maths"}},
        {"agent_ref": '{"name": "maths"}'},
        {"task_source": "maths"},
    ):
        await agent.play(row, provider)
    assert [name for name, _ in agent.rows] == ["main", "maths", "maths", "maths"]
    with pytest.raises(ExceptionGroup) as raised:
        await agent.play({"agent_ref": {"name": "chess"}}, provider)
    assert raised.group_contains(CoppiceError, match="names 'chess'.*one of: maths")


async def test_a_prompt_and_hidden_columns_reach_gym(agent):
    row = {"responses_create_params": json.dumps({"input": "Count.", "metadata": {"a": "b"}}), "answer": 3}
    await agent.play(row, prompt={"system": "Be brief."}, hidden_columns=["answer"])
    await agent.play(row, prompt={"user": "Sing."})
    first, second = (sent["responses_create_params"] for _, sent in agent.rows)
    assert [message["content"] for message in first["input"] + second["input"]] == [
        "Be brief.",
        "Count.",
        "Sing.",
    ]
    assert (first["metadata"]["a"], agent.rows[0][1]["answer"]) == ("b", 3)


async def test_what_a_running_gym_needs_is_asked_for_at_the_start(agent, monkeypatch):
    with pytest.raises(CoppiceError, match="secret GYM"):
        await agent.play(secrets={})
    with pytest.raises(CoppiceError, match="cannot be reached"):
        await agent.play(provider={"url": f"http://127.0.0.1:{free_port()}"})
    monkeypatch.setenv("COPPICE_GATEWAY_BIND", "127.0.0.1")
    with pytest.raises(CoppiceError, match="a fixed port"):
        await agent.play()


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ({"python": "/no/such/python"}, "no interpreter /no/such/python"),
        ({"python": sys.executable, "directory": "/no/such/folder"}, "no folder /no/such/folder"),
        ({"python": sys.executable}, "No module named 'nemo_gym'"),
    ],
)
async def test_a_gym_that_cannot_start_is_explained(settings, advice):
    with pytest.raises(CoppiceError, match=advice):
        await play(["three"], provider={"kind": "nemo_gym", "configs": ["gym.yaml"], **settings})


@pytest.mark.parametrize(
    ("settings", "advice"),
    [
        ({}, "Give either"),
        ({"configs": ["gym.yaml"], "url": "http://127.0.0.1:1"}, "Give either"),
        ({"configs": ["gym.yaml"]}, "python is required"),
        ({"url": "http://127.0.0.1:1"}, "gateway_key_secret is required"),
        ({"url": "http://127.0.0.1:1", "gateway_key_secret": "K", "python": "p"}, "python does not apply"),
    ],
)
def test_settings_name_one_source_of_servers(settings, advice):
    with pytest.raises(InvalidInput, match=advice):
        parse(EnvironmentSpec, {"provider": {"kind": "nemo_gym", **settings}})
