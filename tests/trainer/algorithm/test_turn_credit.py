"""`credit: turn`: its formula, and that its expected gradient leads to the best policy."""

import itertools
import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollouts.errors import InvalidInput
from rollouts.schema import parse
from rollouts.types import Call, Group, Rollout
from trainer.algorithm.batch import make_batch
from trainer.config import RunConfig


def config(**advantage):
    return parse(RunConfig, {"model": "m", "advantage": {"credit": "turn", "scale": "none", **advantage}})


def rollout(*turns, rest=0.0):
    """Each turn is its state and its own reward."""
    calls = [Call([1], [2], [-1.0], [0], state=state, reward=reward) for state, reward in turns]
    return Rollout(calls, reward=rest + sum(reward or 0 for _, reward in turns))


def credited(rollouts, **advantage):
    batch = make_batch([Group(0, rollouts)], config(**advantage))
    return [[call.advantage for call in each.calls] for each in rollouts], batch


def test_a_turn_adds_its_lead_over_those_in_its_state():
    played = [rollout(("a", 1.0), ("b", None), rest=2.0), rollout(("a", 0.0), ("c", 1.0))]
    found, batch = credited(played, discount=0.5, turn_weight=2.0)
    # Returns from "a" are 1 + 0.5 * 2 and 0 + 0.5 * 1. The rollouts earned 3 and 1.
    assert found == [[1 + 2 * 0.75, 1.0], [-1 - 2 * 0.75, -1.0]]
    assert batch.partnered_share == 0.5
    assert [sample.advantage for sample in batch.samples] == [2.5, 1.0, -2.5, -1.0]


def test_equal_totals_are_not_flat_if_a_turn_differs_and_its_scale_stays_sane():
    played = [rollout(("a", 1.0), ("b", 0.0)), rollout(("a", 0.0), ("b", 1.0))]
    found, batch = credited(played, scale="group")
    assert not batch.flat and len(batch.samples) == 2
    assert found == [
        [0, pytest.approx(-math.sqrt(0.5), rel=1e-3)],
        [0, pytest.approx(math.sqrt(0.5), rel=1e-3)],
    ]


@given(st.lists(st.floats(-10, 10), min_size=1, max_size=5), st.integers(2, 7), st.floats(0, 1))
def test_identical_rollouts_are_flat(rewards, size, discount):
    played = [rollout(*((str(at), each) for at, each in enumerate(rewards))) for _ in range(size)]
    assert credited(played, scale="group", discount=discount)[1].flat


def test_without_a_key_the_state_is_the_text_that_a_turn_answers():
    def answering(text, reward):
        played = rollout((None, 0.0), (None, reward))
        said = {"role": "assistant", "content": str(reward)}
        played.calls[0].messages = [{"role": "user", "content": "go"}, said]
        played.calls[1].messages = [
            said,
            {"role": "tool", "content": text, "tool_call_id": str(reward)},
            said,
        ]
        return played

    found, _ = credited([answering("hall", 1.0), answering("hall", 0.0), answering("roof", 0.5)])
    assert [turns[1] for turns in found] == [1.0, -1.0, 0.0]


def test_unscored_rollouts_and_side_calls_have_no_part():
    played = [rollout(("a", 1.0), ("a", None)), rollout(("a", 0.0)), rollout(("a", 9.0))]
    played[0].calls[1].is_turn = played[0].calls[1].trained = False
    played[2].reward = None
    assert credited(played)[0] == [[1.0, None], [-1.0], [None]]


@pytest.mark.parametrize(
    ("settings_", "field"),
    [
        ({"loss": {"name": "gspo"}, "advantage": {"credit": "turn"}}, "advantage.credit"),
        ({"loss": {"name": "sft"}, "advantage": {"credit": "turn"}}, "advantage.credit"),
        ({"advantage": {"discount": 0.9}}, "advantage.discount"),
    ],
)
def test_settings_that_would_do_nothing_are_refused(settings_, field):
    with pytest.raises(InvalidInput) as raised:
        parse(RunConfig, {"model": "m", **settings_})
    assert list(raised.value.problems) == [field]


def expected_gradient(gains, logits, names, size=2):
    """At each place the policy stops, or goes on and earns that place's gain. Every group is listed."""
    going = [1 / (1 + math.exp(-logit)) for logit in logits]
    gradient = [0.0] * len(gains)
    for lengths in itertools.product(range(len(gains) + 1), repeat=size):
        moves = [([True] * length + [False])[: len(gains)] for length in lengths]
        chance = math.prod(
            going[at] if goes else 1 - going[at] for own in moves for at, goes in enumerate(own)
        )
        played = [rollout(*((names[at], gains[at] * goes) for at, goes in enumerate(own))) for own in moves]
        for own, advantages in zip(moves, credited(played)[0], strict=True):
            for at, (goes, advantage) in enumerate(zip(own, advantages, strict=True)):
                gradient[at] += chance * advantage * (goes - going[at])
    return gradient, going


@settings(max_examples=40)
@given(
    st.lists(st.sampled_from([-1.0, -0.3, 0.2, 1.0]), min_size=3, max_size=3),
    st.lists(st.floats(-2, 2), min_size=3, max_size=3),
    st.sampled_from(["abc", "aaa", "aba"]),
)
def test_each_choice_is_pushed_the_way_that_raises_the_reward_when_the_policy_chooses_to_stop(
    gains, logits, names
):
    """Also where places share a name, so that a rollout meets one state again."""
    gradient, going = expected_gradient(gains, logits, names)
    worth = 0.0
    for at in reversed(range(len(gains))):
        of_going = gains[at] + worth  # Stopping is worth 0.
        assert (
            gradient[at] == pytest.approx(0, abs=1e-9)
            if abs(of_going) < 1e-9
            else gradient[at] * of_going > 0
        )
        worth = going[at] * of_going


@pytest.mark.parametrize("names", ["abc", "aaa"])
def test_ascent_ends_at_the_best_policy(names):
    """It must take a loss to reach a gain, and stop before another."""
    logits = [0.0, 0.0, 0.0]
    for _ in range(60):
        gradient, going = expected_gradient([-0.3, 1.0, -0.5], logits, names)
        logits = [logit + 4 * step for logit, step in zip(logits, gradient, strict=True)]
    assert going[0] > 0.95 and going[1] > 0.95 and going[2] < 0.05
