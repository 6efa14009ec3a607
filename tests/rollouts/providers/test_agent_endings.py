"""Side calls and refusals, for each provider whose agent owns its loop. NeMo Gym's are beside its stand-in."""

import pytest

from tests.rollouts.providers.test_openenv_harness import FACTORY
from tests.support.agents import agent
from tests.support.scripted import play, python_reward, scripted_sampler

TITLES = {"skip_containing": ["title"]}
OVERFLOWS = "chat('?!' * 99)"
REFUSED = "chat([{'type': 'input_audio'}])"


def ignoring(call):
    return f"try: {call}\nexcept OSError: pass\n"


@pytest.fixture(params=["command", "openenv_harness"])
def run(request, monkeypatch):
    monkeypatch.setenv("COPPICE_ALLOW_UNSANDBOXED", "1")

    async def played(script, replies, **spec):
        provider = agent(script)
        if request.param == "openenv_harness":
            provider = {"kind": "openenv_harness", "mode": "loop_owning", "code": FACTORY}
        (rollout,) = await play(
            None,
            size=1,
            sampler=scripted_sampler(replies, max_tokens=16, context_length=100),
            row={"script": script},
            provider=provider,
            rewards=[python_reward("def reward(): return 1")],
            retries=0,
            **spec,
        )
        return rollout

    return played


@pytest.mark.parametrize(
    ("script", "replies", "stop_reason"),
    [
        ("chat('work'); chat('title')", ["red", "x" * 40], "stop"),
        ("chat('work'); chat('title')", ["x" * 40, "red"], "length"),
        (f"chat('work')\n{ignoring(OVERFLOWS)}chat('title')", ["red", "blue"], "context_full"),
        ("chat('work')\n" + ignoring("chat('title' + '?!' * 99)"), ["red"], "stop"),
    ],
)
async def test_a_side_call_decides_neither_the_answer_nor_the_stop_reason(run, script, replies, stop_reason):
    rollout = await run(script, replies, train_calls=TITLES)
    assert (rollout.stop_reason, rollout.completion) == (stop_reason, replies[0][:16])
    assert rollout.messages[0]["content"] == "work"
    assert [call.trained for call in rollout.calls] == [True, False][: len(replies)]


async def test_an_agent_that_made_only_side_calls_is_no_zero(run):
    rollout = await run("chat('title')", ["red"], train_calls=TITLES)
    assert rollout.reward is None and "side calls" in rollout.error


async def test_needing_a_tool_call_does_not_change_the_answer(run):
    rollout = await run(
        "chat('work'); chat('title')", ["red", "blue"], train_calls=TITLES | {"need_tool_call": True}
    )
    assert (rollout.completion, [call.trained for call in rollout.calls]) == ("red", [False, False])


@pytest.mark.parametrize(
    "script",
    [
        REFUSED,
        f"chat('work'); {REFUSED}",
        f"chat('work')\n{ignoring(REFUSED)}",
        f"chat('work')\n{ignoring(REFUSED)}chat('title')",
    ],
)
async def test_an_agent_that_ends_at_a_refusal_is_no_zero(run, script):
    rollout = await run(script, ["red", "blue"], train_calls=TITLES)
    assert (rollout.reward, rollout.stop_reason) == (None, "error")
    assert "'input_audio' is not supported" in rollout.error.partition("\n")[0]


@pytest.mark.parametrize("call", [REFUSED, OVERFLOWS])
async def test_an_agent_that_gets_past_a_refusal_is_scored(run, call):
    rollout = await run(f"chat('work')\n{ignoring(call)}chat('again')", ["red", "blue"])
    assert (rollout.error, rollout.stop_reason, rollout.completion) == (None, "stop", "blue")
