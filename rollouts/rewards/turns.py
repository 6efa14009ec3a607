"""Rewards for single turns: from a provider's outcome or a component's score onto a rollout's calls."""

from math import fsum

from rollouts.errors import CoppiceError
from rollouts.rewards.python_host import checked_score
from rollouts.types import Outcome, Rollout, Score


def note_turns(rollout: Rollout, outcome: Outcome) -> None:
    """While `trained` still says which replies the provider meant to train on, and received."""
    for call in rollout.calls:
        call.is_turn = call.trained
    turns = rollout.turns
    if outcome.turn_states and len(outcome.turn_states) != len(turns):
        raise CoppiceError(
            f"The provider gave {miscount(len(outcome.turn_states), 'turn_states', len(turns))}"
        )
    for call, state in zip(turns, outcome.turn_states, strict=False):
        call.state = state
    rollout.own_score = checked_score({"reward": outcome.reward, "turn_rewards": list(outcome.turn_rewards)})


def miscount(given: int, name: str, turns: int) -> str:
    return f"{given} {name} for {turns} turn{'s' * (turns != 1)}. Give one for each reply of the model, in order."


def fitted(score: Score, rollout: Rollout) -> Score:
    """A list of another length could only be matched to the turns by guessing."""
    if score.turns and len(score.turns) != len(rollout.turns):
        return Score(error=f"It gave {miscount(len(score.turns), 'turn_rewards', len(rollout.turns))}")
    return score


def share_out(rollout: Rollout) -> None:
    scores = [each for each in rollout.scores.values() if each.turns and each.weight]
    for place, call in enumerate(rollout.turns):
        terms = [each.weight * value for each in scores if (value := each.turns[place]) is not None]
        call.reward = fsum(terms) if terms and rollout.reward is not None else None
