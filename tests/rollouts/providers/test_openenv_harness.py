"""Session factories that need no OpenEnv: the processes, the hooks and the faults."""

import asyncio
import os
import shutil
import uuid

import psutil
import pytest

from rollouts.errors import CoppiceError, InvalidInput
from rollouts.providers.base import Resources
from rollouts.providers.upstream import HarnessConfig
from tests.support.scripted import play
from tests.support.waiting import is_alive

FACTORY = """
import json, os, signal, subprocess, sys, time, urllib.request
from pathlib import Path
from types import SimpleNamespace as Made

LOADED_IN = os.getpid()

def chat(text):
    body = json.dumps({"model": "policy", "messages": [{"role": "user", "content": text}]}).encode()
    headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"], "Content-Type": "application/json"}
    request = urllib.request.Request(os.environ["OPENAI_BASE_URL"] + "/chat/completions", body, headers)
    return json.load(urllib.request.urlopen(request))["choices"][0]["message"]["content"]

class Session:
    def __init__(self, task):
        self.task, self.score, self.seen = task, 0.5, {}
    def initial_messages(self):
        return [{"role": "user", "content": "go"}]
    def list_tools(self):
        return [Made(name="do", description="Does it.", input_schema={"type": "object", "properties": {}})]
    def call_tool(self, name, arguments):
        exec(self.task["script"])
        return Made(data={"ok": True}, done=False, metadata={}, error=None)
    def wait_for_completion(self, timeout_s):
        exec(self.task["script"])
        return 3
    def verify(self, transcript, final_state):
        return Made(env_reward=self.score, metrics=self.seen, artifacts={})
    def close(self):
        if "closed" in self.task:
            Path(self.task["closed"]).touch()

class factory:
    def __init__(self, base_url=None, level=0):
        self.given = [base_url, level]
    def create(self, task, seed, episode_id):
        session = Session(task)
        session.seen.update(given=self.given, seed=seed, columns=sorted(task), loaded_in=LOADED_IN)
        return session
"""
CALL = '<tool_call>{"name": "do", "arguments": {}}</tool_call>'


@pytest.fixture(autouse=True)
def _allow_a_machine_without_isolation(monkeypatch):
    monkeypatch.setenv("COPPICE_ALLOW_UNSANDBOXED", "1")


async def sessions(script, replies=(CALL, "done"), *, hooks="", row=None, spec=None, size=1, **settings):
    provider = {"kind": "openenv_harness", "code": FACTORY + hooks, **settings}
    return await play(
        replies if callable(replies) else list(replies),
        size=size,
        row={"script": script, **(row or {})},
        provider=provider,
        **{"prompt": None, "retries": 0, **(spec or {})},
    )


def running(mark):
    found = psutil.process_iter(["cmdline"])
    return [each for each in found if mark in (each.info["cmdline"] or ()) and is_alive(each)]


def daemon(mark):
    return f"subprocess.Popen([sys.executable, '-c', 'import time; time.sleep(60)', '{mark}'], start_new_session=True)"


async def test_rollouts_share_one_import_and_nothing_else(monkeypatch):
    monkeypatch.setenv("DATABASE_URL", "postgres://private")
    script = (
        "self.seen.update(pid=os.getpid(), files=os.listdir(), key=len(os.environ['KEY']), "
        "database=os.environ.get('DATABASE_URL')); Path('mine').touch()"
    )
    spec = {"secrets": {"KEY": "0123456789"}, "hidden_columns": ["answer"]}
    rollouts = await sessions(
        script,
        lambda _: CALL,
        size=3,
        row={"answer": 1},
        spec=spec,
        max_turns=1,
        factory_options={"level": 2},
    )
    seen = [rollout.info["metrics"] for rollout in rollouts]
    assert len({each.pop("pid") for each in seen}) == 3 and len({each.pop("loaded_in") for each in seen}) == 1
    expected = {
        "given": [None, 2],
        "seed": 0,
        "columns": ["script"],
        "files": [],
        "key": 10,
        "database": None,
    }
    assert seen == [expected] * 3
    assert [(each.reward, each.stop_reason) for each in rollouts] == [(0.5, "max_turns")] * 3


async def test_hooks_shape_the_reward_and_choose_the_calls():
    hooks = (
        "def reward(outcome):\n"
        "    return outcome.env_reward + 10 * outcome.tool_counts['do'] + outcome.task['bonus']\n"
        "def train_call(call):\n"
        "    return bool(call.tool_calls) and call.index > 0\n"
    )
    spec = {"hidden_columns": ["bonus"]}
    (rollout,) = await sessions("", [CALL, CALL, "done"], hooks=hooks, row={"bonus": 100}, spec=spec)
    assert rollout.reward == 120.5
    assert [call.trained for call in rollout.calls] == [False, True, False]


async def test_a_refused_argument_is_told_and_a_broken_tool_is_no_zero():
    (refused,) = await sessions("raise ValueError('too big')")
    assert (refused.reward, refused.messages[2]["content"]) == (0.5, "Error: ValueError: too big")
    (broken,) = await sessions("raise ConnectionError('sandbox lost')")
    assert broken.reward is None and "sandbox lost" in broken.error


async def test_a_session_that_gives_no_score_is_unscored():
    (rollout,) = await sessions("self.score = None")
    assert (rollout.reward, rollout.error) == (None, None)


async def test_a_rollout_that_is_given_up_is_closed_and_leaves_nothing(tmp_path):
    mark, closed = uuid.uuid4().hex, tmp_path / "closed"
    spec = {"rollout_timeout": 1.5}
    hooks = f"def reward(outcome):\n    {daemon(mark)}\n    time.sleep(60)\n"
    (rollout,) = await sessions("", hooks=hooks, row={"closed": str(closed)}, spec=spec)
    assert rollout.stop_reason == "timeout" and closed.exists() and not running(mark)


async def test_a_daemon_ends_with_its_rollout_and_not_with_the_run():
    mark, alive = uuid.uuid4().hex, []

    def reply(prompt):
        alive.append(len(running(mark)))
        return "done" if '"ok"' in prompt else CALL

    await sessions(daemon(mark), reply, size=2, spec={"max_concurrency": 1})
    assert alive == [0, 1, 0, 1]


async def test_the_interpreter_is_started_again_after_it_is_killed(tmp_path):
    once = tmp_path / "killed"
    script = f"if not os.path.exists('{once}'): Path('{once}').touch(); os.kill(LOADED_IN, 9); time.sleep(60)"
    (rollout,) = await sessions(script, [CALL, CALL, "done"], spec={"retries": 2, "retry_seconds": 0.1})
    assert rollout.reward == 0.5 and rollout.retries >= 1


async def test_an_agent_reaches_the_model_by_its_own_address():
    script = "self.score = len(chat('hello')); self.seen['url'] = os.environ['OPENAI_BASE_URL']"
    rollouts = await sessions(script, lambda _: "red", size=2, mode="loop_owning")
    seen = [rollout.info["metrics"] for rollout in rollouts]
    assert seen[0]["url"] == seen[0]["given"][0] != seen[1]["url"]
    assert [(each.reward, each.info["exit_code"], len(each.calls)) for each in rollouts] == [(3, 3, 1)] * 2


@pytest.mark.parametrize(
    "wait", ["time.sleep(timeout_s); raise subprocess.TimeoutExpired('agent', 1)", "time.sleep(60)"]
)
async def test_an_agent_that_times_out_is_verified(wait):
    hooks = "def reward(outcome):\n    return outcome.env_reward - outcome.timed_out\n"
    (rollout,) = await sessions(
        f"chat('hi'); {wait}", ["red"], hooks=hooks, mode="loop_owning", agent_timeout=0.1
    )
    assert (rollout.stop_reason, rollout.reward, len(rollout.calls)) == ("agent_timeout", -0.5, 1)


async def test_a_side_call_that_comes_last_is_not_the_transcript():
    hooks = "def train_call(call):\n    return call.messages[0]['content'] != 'title'\n"
    (rollout,) = await sessions(
        "chat('work'); chat('title')", ["red", "x" * 300], hooks=hooks, mode="loop_owning"
    )
    assert rollout.stop_reason == "stop"
    assert (rollout.completion, [call.trained for call in rollout.calls]) == ("red", [True, False])


async def test_an_agent_that_never_calls_the_model_is_no_zero():
    (rollout,) = await sessions("", mode="loop_owning")
    assert rollout.reward is None and "exited with 3 before the model had answered" in rollout.error


async def test_an_agent_that_times_out_without_calling_the_model_is_no_zero():
    (rollout,) = await sessions(
        "time.sleep(timeout_s); raise TimeoutError", mode="loop_owning", agent_timeout=0.1
    )
    assert rollout.reward is None and "ran out of time before the model had answered" in rollout.error


async def test_another_timeout_is_not_the_agents():
    (rollout,) = await sessions("chat('hi'); raise TimeoutError('no sandbox')", ["red"], mode="loop_owning")
    assert (rollout.reward, rollout.stop_reason) == (None, "error") and "no sandbox" in rollout.error


async def test_the_verifier_is_not_shown_a_side_call():
    hooks = "Session.verify = lambda self, transcript, state: Made(env_reward=len(transcript[-1]['content']))"
    spec = {"train_calls": {"skip_containing": ["title"]}}
    (rollout,) = await sessions(
        "chat('work'); chat('title')", ["red", "purple"], hooks=hooks, spec=spec, mode="loop_owning"
    )
    assert rollout.reward == len("red")


async def test_an_agent_sees_neither_the_workers_files_nor_its_ports(tmp_path):
    (tmp_path / "private").touch()
    notices = []
    async with await asyncio.start_server(lambda _, writer: writer.close(), "127.0.0.1", 0) as server:
        script = (
            f"import socket; chat('hi'); self.seen['file'] = os.path.exists('{tmp_path}/private'); "
            f"self.seen['port'] = socket.socket().connect_ex({server.sockets[0].getsockname()}) == 0"
        )
        (rollout,) = await sessions(script, ["red"], mode="loop_owning", spec={"notices": notices})
    if any("without isolation" in notice for notice in notices):
        pytest.skip("bubblewrap does not work here")
    assert (rollout.info["metrics"]["file"], rollout.info["metrics"]["port"]) == (False, False)


async def test_an_agent_needs_isolation_or_an_administrators_leave(monkeypatch):
    monkeypatch.delenv("COPPICE_ALLOW_UNSANDBOXED")
    monkeypatch.setenv("PATH", os.devnull)
    assert not shutil.which("bwrap")
    with pytest.raises(CoppiceError, match="COPPICE_ALLOW_UNSANDBOXED=1"):
        await sessions("", mode="loop_owning")


async def test_a_factory_is_found_by_its_import_path(tmp_path):
    (tmp_path / "my_sessions.py").write_text(FACTORY)
    (rollout,) = await sessions("", code="", factory="my_sessions:factory", python_path=[str(tmp_path)])
    assert rollout.reward == 0.5


async def test_the_connection_test_names_the_hooks():
    config = HarnessConfig(code=f"{FACTORY}def train_call(call):\n    return True\n")
    async with config.open(Resources(None, {}, None)) as provider:
        assert (await provider.check()).endswith("Its hooks are: train_call.")


async def test_a_factory_that_cannot_be_loaded_says_why():
    with pytest.raises(CoppiceError, match=r"could not be loaded.*No module named 'absent'"):
        await sessions("", factory="absent:factory")
    with pytest.raises(InvalidInput, match="defines no 'Other'"):
        await sessions("", factory="Other")
