"""A crash that leaves its rollout scored is named by its cause."""

import subprocess
import sys

import pytest

from rollouts.crashes import note_verifiers_end, noting_crashes
from rollouts.sandbox.running import Result
from tests.support.agents import agent
from tests.support.scripted import play, python_reward

CONSTANT = [python_reward("def reward(): return 0")]


def verifier(code):
    return {"command": ["python", "check.py"], "files": {"check.py": code}}


@pytest.mark.parametrize(
    ("ending", "check", "crashes"),
    [
        ("", "{}['answer']", {"verifier: KeyError": "KeyError: 'answer'"}),
        (
            "",
            "import json; json.loads('')",
            {"verifier: JSONDecodeError": "json.decoder.JSONDecodeError: Expecting"},
        ),
        ("", "import os; os.abort()", {"verifier: exit code -6": ""}),
        ("", "assert 1 == 2, 'wrong'", {}),
        ("", "raise SystemExit('wrong')", {}),
        ("raise SystemExit('no config')", "exit(1)", {"agent: exit code 1": "no config"}),
        ("raise OSError(os.environ['KEY'])", "exit(1)", {"agent: OSError": "OSError: [secret KEY]"}),
    ],
)
async def test_an_agents_or_a_verifiers_crash_is_told_from_a_verdict(ending, check, crashes):
    provider = agent(f"chat('hi')\n{ending}", verify=verifier(check))
    [rollout] = await play(["a"], provider=provider, secrets={"KEY": "hunter2-hunter2"})
    assert (rollout.reward, rollout.crashes.keys()) == (0, crashes.keys())
    assert all(rollout.crashes[cause].startswith(message) for cause, message in crashes.items())


async def test_a_tools_exception_belongs_to_its_own_rollout():
    calls = [
        f'<tool_call>{{"name": "half", "arguments": {{"by": {by}}}}}</tool_call>' for by in (0, 2, '"x"')
    ]
    provider = {"kind": "tools", "code": "def half(by: int): return 1 / by", "max_turns": 1}
    for rollout in await play(calls, provider=provider, rewards=CONSTANT):
        raised = {"tool half: ZeroDivisionError": "ZeroDivisionError: division by zero"}
        assert rollout.crashes == (raised if rollout.completion == calls[0] else {})


@pytest.mark.parametrize(
    ("code", "kind"),
    [
        ("try: 1 / 0\nexcept Exception: {}[1]", "KeyError"),
        ("raise ValueError('one\\nNameError: two')", "ValueError"),
        ("def f(): f()\nf()", "RecursionError"),
        ("class Stuck(Exception): pass\nraise Stuck", "Stuck"),
        ("x = (", "SyntaxError"),
    ],
)
def test_the_last_exception_is_read_from_what_python_prints(code, kind):
    ended = subprocess.run(
        [sys.executable, "-ISc", code], capture_output=True, text=True, timeout=60, check=False
    )
    with noting_crashes() as crashes:
        note_verifiers_end(Result(ended.returncode, None, "", ended.stderr))
    assert list(crashes) == [f"verifier: {kind}"]


async def test_a_tools_message_that_is_cut_within_a_secret_keeps_none_of_it():
    code = "import os\ndef fail(): raise OSError('x' * 75 + os.environ['KEY'])"
    provider = {"kind": "tools", "code": code, "max_turns": 1, "max_result_chars": 100}
    call = '<tool_call>{"name": "fail", "arguments": {}}</tool_call>'
    [rollout] = await play([call], provider=provider, rewards=CONSTANT, secrets={"KEY": "hunter2-hunter2"})
    assert "hunter" not in (message := rollout.crashes["tool fail: OSError"]) and "[secret KEY]" in message
