import json
from pathlib import Path

import pytest
import yaml

from rollouts import CoppiceError, Resources
from rollouts.errors import InvalidInput
from rollouts.gateway.server import Gateway
from rollouts.providers.command import CommandConfig
from rollouts.schema import parse
from tests.support.agents import agent
from tests.support.scripted import play, python_reward, scripted_sampler

WRITES_ANSWER = "open('answer', 'w').write(chat('hello'))\n"
COMPARES = {
    "command": ["python", "checks/compare.py"],
    "files": {
        "checks/compare.py": "import json\nassert open('answer').read() == json.load(open('task.json'))['a']"
    },
}
HIDDEN = {"row": {"q": "?", "a": "right"}, "hidden_columns": ["a"]}
TURNS = [python_reward("def reward(rollout): return rollout.turns")]


async def one(provider, replies=("right",), **spec):
    (rollout,) = await play(list(replies), size=1, provider=provider, retries=0, **spec)
    return rollout


async def test_the_agent_gets_its_task_its_prompt_and_its_variables():
    code = """chat('hi')
print(json.dumps({
    "folder": sorted(os.listdir()),
    "task": json.load(open("task.json")),
    "prompt": open(os.environ["COPPICE_PROMPT_FILE"]).read(),
    "messages": json.load(open(os.environ["COPPICE_MESSAGES_FILE"])),
    "extra": os.environ["EXTRA"] == f"{os.environ['ANTHROPIC_BASE_URL']}/v1 hunter2-hunter2 $UNKNOWN",
    "secret": os.environ["KEY"],
}))"""
    provider = agent(code, env={"EXTRA": "${OPENAI_BASE_URL} $KEY $UNKNOWN"}, verify=COMPARES)
    rollout = await one(provider, secrets={"KEY": "hunter2-hunter2"}, **HIDDEN)
    assert json.loads(rollout.info["stdout"]) == {
        "folder": ["agent.py", "task.json"],
        "task": {"q": "?"},
        "prompt": "hello",
        "messages": [{"role": "user", "content": "hello"}],
        "extra": True,
        "secret": "[secret KEY]",
    }


@pytest.mark.parametrize(("row", "asked"), [({"prompt": "from the row"}, "from the row"), ({"q": 1}, "")])
async def test_a_prompt_is_optional(row, asked):
    provider = agent("chat('hi'); print(open(os.environ['COPPICE_PROMPT_FILE']).read(), end='')")
    rollout = await one(provider, row=row, prompt=None, rewards=TURNS)
    assert (rollout.info["stdout"], rollout.reward, rollout.completion) == (asked, 1, "right")


async def test_the_verifier_scores_each_folder_with_the_hidden_columns():
    rollouts = await play(["right", "wrong"], provider=agent(WRITES_ANSWER, verify=COMPARES), **HIDDEN)
    assert {each.completion: each.reward for each in rollouts} == {"right": 1, "wrong": 0}


async def test_the_small_agent_of_the_docs_needs_no_package():
    page = (Path(__file__).parents[3] / "docs" / "providers" / "command.md").read_text()
    spec = yaml.safe_load(page.split("```")[3].removeprefix("yaml"))["environment"]
    del spec["dataset"]
    spec["provider"]["command"].insert(1, "-S")
    assert (await one(**spec, row={"question": "?", "answer": "right"}, prompt=None)).reward == 1


async def test_the_verifier_cannot_call_the_model():
    verify = {"command": ["sh", "-c", 'test -z "$OPENAI_BASE_URL" && test ! -e /run/coppice/gateway']}
    assert (await one(agent("chat('hi')", verify=verify))).reward == 1


@pytest.mark.parametrize(
    ("script", "reward"),
    [
        ("echo 3 passed; echo 0.75; echo note >&2", 0.75),
        ("echo 1; exit 1", 0),
        ("echo ok", None),
        ("echo nan", None),
    ],
)
async def test_a_verifier_may_report_a_number(script, reward):
    rollout = await one(agent("chat('hi')", verify={"command": ["sh", "-c", script], "score": "last_line"}))
    assert rollout.reward == reward and (reward is not None or "not a number" in rollout.error)


BROKEN_VERIFIERS = [
    ["sh", "-c", "pytset"],
    ["sh", "-c", "./task.json"],
    ["sh", "chek.sh"],
    ["python", "chek.py"],
    ["python", "-I", "-m", "pytset"],
]


@pytest.mark.parametrize("command", BROKEN_VERIFIERS)
async def test_a_verifier_that_cannot_run_is_no_zero(command):
    rollout = await one(agent("chat('hi')", verify={"command": command}))
    assert rollout.reward is None and "verifier could not run" in rollout.error


@pytest.mark.parametrize("script", ["python solution.py", "./solution || exit 1"])
async def test_a_solution_that_is_missing_scores_zero(script):
    assert (await one(agent("chat('hi')", verify={"command": ["sh", "-c", script]}))).reward == 0


async def test_code_that_hangs_the_verifier_scores_zero():
    rollout = await one(agent("chat('hi')", verify={"command": ["sleep", "60"], "timeout": 0.3}))
    assert (rollout.reward, rollout.info["verify"]["limit"]) == (0, "time")


async def test_an_agent_that_times_out_is_still_verified():
    rollout = await one(agent(f"{WRITES_ANSWER}time.sleep(60)", verify=COMPARES, timeout=3), **HIDDEN)
    assert (rollout.stop_reason, rollout.reward, rollout.info["exit_code"]) == ("agent_timeout", 1, None)


async def test_a_crash_on_a_bad_reply_is_scored():
    rollout = await one(agent("json.loads(chat('hi'))", verify=COMPARES), **HIDDEN)
    assert (rollout.reward, rollout.error, rollout.info["exit_code"]) == (0, None, 1)
    assert "JSONDecodeError" in rollout.info["stderr"]


async def test_a_full_context_is_scored():
    sampler = scripted_sampler(["right"], context_length=64)
    rollout = await one(agent(f"{WRITES_ANSWER}chat('?!' * 99)", verify=COMPARES), sampler=sampler, **HIDDEN)
    assert (rollout.stop_reason, rollout.reward) == ("context_full", 1)


@pytest.mark.parametrize(
    ("provider", "problem"),
    [
        (agent("import absent"), "No module named 'absent'"),
        (agent("pass"), "exited with 0 before the model"),
        (agent("time.sleep(60)", timeout=0.3), "time limit before the model"),
        (agent("", command=["absent"]), "'absent' cannot be started"),
        (agent("chat('hi')", verify={"command": ["absent"]}), "'absent' cannot be started"),
    ],
)
async def test_what_the_model_did_not_cause_is_never_zero(provider, problem):
    rollout = await one(provider, rewards=TURNS)
    assert (rollout.reward, rollout.stop_reason) == (None, "error") and problem in rollout.error


async def test_a_secret_is_not_cut_in_half_by_the_tail():
    provider = agent("chat('hi'); print(os.environ['KEY'] + '.' * 3990)")
    rollout = await one(provider, rewards=TURNS, secrets={"KEY": "hunter2-hunter2"})
    assert len(rollout.info["stdout"]) == 4000 and "hunter2" not in rollout.info["stdout"]


async def test_the_connection_test_looks_for_the_programs():
    async def check(**settings):
        async with (
            Gateway() as gateway,
            parse(CommandConfig, settings).open(Resources(gateway, {}, None)) as provider,
        ):
            return await provider.check()

    found = await check(command=["./go"], files={"go": "#!/bin/sh"}, verify={"command": ["python"]})
    assert "isolated by bubblewrap" in found and "./go" in found and "bin/python" in found
    with pytest.raises(CoppiceError, match=r"no program 'python agent\.py'"):
        await check(command=["python agent.py"])
    assert "The verifier is" in await check(command=["python"], verify=COMPARES)
    for command in BROKEN_VERIFIERS:
        with pytest.raises(CoppiceError, match="verifier could not run"):
            await check(command=["python"], verify={"command": command})


@pytest.mark.parametrize(
    "settings",
    [
        {"command": []},
        {"command": ["a\0"]},
        *({"files": {name: ""}} for name in ("../out", "/etc/out", "a//b", "", "task.json", "x" * 300)),
        {"files": {"a": "", "a/b": ""}},
        {"env": {"A=B": ""}},
        {"sandbox": {"mounts": ["relative"]}},
    ],
)
def test_bad_settings_are_refused_by_name(settings):
    with pytest.raises(InvalidInput, match=f"^{next(iter(settings))}"):
        parse(CommandConfig, {"command": ["python"], **settings})
