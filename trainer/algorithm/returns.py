"""Each turn's discounted return, and which turns of a group began in the same state."""

from collections.abc import Hashable, Sequence
from itertools import takewhile
from math import fsum

from rollouts.chat.history import gist
from rollouts.types import Call, Rollout

Visits = list[tuple[Rollout, list[tuple[Call, float]]]]
"""The rollouts that were in one state, each with the turns that it began there and their returns."""


def returns_by_state(rollouts: Sequence[Rollout], discount: float) -> list[Visits]:
    states: dict[Hashable, Visits] = {}
    for rollout in rollouts:
        for call, value in _returns(rollout, discount):
            visits = states.setdefault(_state_of(call), [])
            if not visits or visits[-1][0] is not rollout:
                visits.append((rollout, []))
            visits[-1][1].append((call, value))
    return list(states.values())


def _returns(rollout: Rollout, discount: float) -> list[tuple[Call, float]]:
    """Whatever no single turn earned goes to the last."""
    if rollout.reward is None or not (turns := rollout.turns):
        return []
    rewards = [call.reward or 0.0 for call in turns[:-1]]
    returns = [fsum([rollout.reward, *(-each for each in rewards)])]
    for reward in reversed(rewards):
        returns.append(reward + discount * returns[-1])
    return list(zip(turns, reversed(returns), strict=True))


def _state_of(call: Call) -> Hashable:
    """The provider's name for it, or else the messages that the turn answers."""
    if call.state is not None:
        return call.state
    answered = takewhile(lambda message: message["role"] != "assistant", reversed(call.messages[:-1]))
    return tuple(map(gist, answered))
