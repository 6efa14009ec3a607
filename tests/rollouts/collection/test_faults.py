from contextlib import nullcontext
from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollouts import CoppiceError, InfrastructureError, Outcome
from rollouts.collection.mixture import Mixture
from rollouts.providers.single_turn import SingleTurn, SingleTurnConfig
from tests.support.scripted import TOKENIZER, play, python_reward, scripted_sampler

ONE = [python_reward("def reward(): return 1")]


def failing(monkeypatch, causes):
    """Makes the provider fail with each cause in turn, after it has called the model. None is a success."""
    causes, real = iter(causes), SingleTurn.play

    async def play(self, task, policy):
        outcome = await real(self, task, policy)
        if cause := next(causes, None):
            raise InfrastructureError(cause)
        return outcome

    monkeypatch.setattr(SingleTurn, "play", play)


async def test_a_fault_is_played_again_from_the_start(monkeypatch):
    failing(monkeypatch, ["down", "down"])
    (rollout,) = await play(["one", "two", "three"], size=1, rewards=ONE, retry_seconds=0.01)
    assert (rollout.reward, rollout.retries, rollout.completion, len(rollout.calls)) == (1, 2, "three", 1)


async def test_a_fault_that_lasts_is_unscored_and_never_zero(monkeypatch):
    failing(monkeypatch, ["down"] * 2)
    (rollout,) = await play(["one", "two"], size=1, rewards=ONE, retries=1, retry_seconds=0.01)
    assert (rollout.reward, rollout.stop_reason, rollout.error) == (
        None,
        "error",
        "The environment failed. down",
    )


async def test_above_the_error_rate_the_run_stops_with_the_commonest_cause(monkeypatch):
    failing(monkeypatch, ["odd", None, *(f"refused\nlog {index}" for index in range(14))])
    with pytest.raises(ExceptionGroup) as caught:
        await play(["a"] * 16, rewards=ONE, retries=0)
    assert caught.group_contains(CoppiceError, match=r"15 of its last 16 .*\(14 times\).*refused\nlog 13")


async def test_a_providers_own_score_is_a_component(monkeypatch):
    scores = iter([0.5, None, float("nan")])

    async def score(self, task, policy):
        return Outcome([], reward=next(scores))

    monkeypatch.setattr(SingleTurn, "play", score)
    monkeypatch.setattr(SingleTurnConfig, "has_reward", True)
    rollouts = await play(["a"] * 3, rewards=ONE)
    assert [rollout.reward for rollout in rollouts] == [1.5, 1, None]
    assert rollouts[0].scores["environment"].value == 0.5


async def test_a_secret_reaches_the_code_but_neither_the_model_nor_the_record():
    secret = 'hunter2-"quoted"'
    tools = {"kind": "tools", "code": "import os\ndef leak(): return {'key': os.environ['KEY']}"}
    (rollout,) = await play(
        ['<tool_call>{"name": "leak"}</tool_call>', "done"],
        size=1,
        provider=tools,
        rewards=[python_reward("import os\ndef reward(): raise ValueError(os.environ['KEY'])")],
        secrets={"KEY": secret},
    )
    assert "[secret KEY]" in rollout.error and "[secret KEY]" in TOKENIZER.decode(rollout.calls[1].prompt_ids)
    assert "hunter2" not in repr(rollout) and rollout.calls[1].parent == 0


@pytest.mark.parametrize(
    ("rule", "trained"),
    [
        ({}, [True] * 3),
        ({"need_tools": True}, [False, True, True]),
        ({"need_tool_call": True}, [False, True, False]),
        ({"skip_containing": ["a title"]}, [False, True, True]),
    ],
)
async def test_calls_can_be_kept_out_of_training(monkeypatch, rule, trained):
    class Agent(SingleTurn):
        async def play(self, task, policy):
            await policy.chat([{"role": "system", "content": "Write a title."}, *task.messages])
            for _ in range(2):
                await policy.chat(task.messages, [{"type": "function", "function": {"name": "go"}}])
            return Outcome([])

    monkeypatch.setattr(SingleTurnConfig, "open", lambda *_: nullcontext(Agent()))
    sampler = scripted_sampler(["Title", '<tool_call>{"name": "go"}</tool_call>', "done"])
    (rollout,) = await play(None, size=1, sampler=sampler, rewards=ONE, train_calls=rule)
    assert [call.trained for call in rollout.calls] == trained
    assert rollout.completion == rollout.messages[-1]["content"] == "done"


@given(st.lists(st.floats(0.1, 10), min_size=1, max_size=4), st.integers(1, 200))
def test_environments_are_drawn_by_weight_each_in_its_own_order(weights, count):
    mixture = Mixture([SimpleNamespace(weight=weight) for weight in weights])
    picks = [mixture.pick(draw) for draw in reversed(range(count))][::-1]
    for position, weight in enumerate(weights):
        own = [draw for at, draw in picks if at == position]
        assert own == list(range(len(own))) and abs(len(own) - count * weight / sum(weights)) <= 1.5
