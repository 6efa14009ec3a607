import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollouts import Outcome, Policy
from rollouts.environment import EnvironmentSpec
from rollouts.policy import recorded_rollout
from rollouts.providers.step_rewards import StepRewards
from rollouts.rewards.assignments import assignment_of
from rollouts.rewards.made_up import made_up_rollout
from rollouts.rewards.scorer import open_scorer
from rollouts.rewards.turns import note_turns
from tests.support.chat_templates import HERMES
from tests.support.scripted import play, python_reward, scripted_sampler

TOOLS = {"kind": "tools", "code": "def save(text: str):\n    'Saves.'\n    return 'saved'"}


def returning(value, **settings):
    return python_reward(f"def reward(rollout):\n    return {value}", **settings)


async def test_components_turn_rewards_are_weighted_and_add_up_to_the_rollouts():
    calls = (
        "{'turn_rewards': [0.5 if 'tool_calls' in each else None for each in rollout.replies], 'reward': 1}"
    )
    rewards = [
        returning(calls, name="calls", weight=2),
        returning("{'turn_rewards': [-1, -0.25]}", name="cost"),
        returning("{'turn_rewards': [7, 7]}", name="watched", weight=0),
    ]
    (rollout,) = await play([HERMES, "done"], size=1, provider=TOOLS, rewards=rewards)
    assert [call.reward for call in rollout.calls] == [0.0, -0.25]
    assert (rollout.reward, rollout.scores["calls"].value) == (1.75, 1.5)


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ("{'turn_rewards': [1, 2]}", "2 turn_rewards for 1 turn."),
        ("{'turn_rewards': [float('nan')]}", "not a usable reward"),
        ("{'turn_rewards': [1], 'score': 1}", 'only "reward"'),
    ],
)
async def test_turn_rewards_that_do_not_fit_leave_the_rollout_unscored(value, cause):
    (rollout,) = await play(["a"], rewards=[returning(value)])
    assert rollout.reward is None and cause in rollout.error


@given(st.lists(st.lists(st.floats(-100, 100), max_size=2), min_size=1, max_size=4).filter(any))
async def test_a_servers_step_rewards_reach_their_turns_and_keep_their_total(by_turn):
    policy = Policy(scripted_sampler(lambda _: "a"), 0)
    steps = StepRewards(policy)
    for values in by_turn:
        await policy.chat([{"role": "user", "content": "go"}])
        for value in values:
            steps.add(value)
    for counted, total in (("last", steps.values[-1]), ("sum", sum(steps.values))):
        rollout = recorded_rollout(policy, outcome := steps.scored(Outcome([]), counted, 0.0))
        note_turns(rollout, outcome)
        assert rollout.own_score.value == pytest.approx(total, abs=1e-25 if counted == "last" else 1e-12)
    assert rollout.own_score.turns == [sum(values) if values else None for values in by_turn]


async def test_a_reply_typed_on_the_bench_is_a_turn():
    spec = EnvironmentSpec(
        rewards=[returning("{'turn_rewards': [len(each['content']) for each in rollout.replies]}")]
    )
    rollout = made_up_rollout(assignment := assignment_of(spec, {"prompt": "?"}, 0, None), "four")
    async with open_scorer(spec.rewards, {}) as scorer:
        await scorer.score(assignment, [rollout])
    assert rollout.reward == 4
