"""Calls are stored as their parent plus new ids. This gives whole prompts back."""

from itertools import chain
from typing import Any

from rollouts import types
from webapp.trajectories.models import Rollout

SAME_IN_CALL = (
    "parent",
    "output_ids",
    "logprobs",
    "versions",
    "finish_reason",
    "trained",
    "messages",
    "tools",
    "is_turn",
    "state",
    "reward",
    "advantage",
)
"""The fields that a call and its row hold alike."""


def calls_of(rollout: Rollout) -> list[types.Call]:
    """A stored rollout's calls in order, each with its whole prompt."""
    rows = sorted(rollout.calls.all(), key=lambda row: row.index)
    calls = []
    for row in rows:
        pieces, ancestor = [row.new_prompt_ids], row
        while ancestor.parent is not None:
            ancestor = rows[ancestor.parent]
            pieces += [ancestor.output_ids, ancestor.new_prompt_ids]
        calls.append(
            types.Call(
                prompt_ids=list(chain.from_iterable(reversed(pieces))),
                top_ids=_per_token(row.top_ids, len(row.output_ids)),
                top_logprobs=_per_token(row.top_logprobs, len(row.output_ids)),
                **{name: getattr(row, name) for name in SAME_IN_CALL},
            )
        )
    return calls


def _per_token(flat: list[Any], tokens: int) -> list[list[Any]]:
    width = len(flat) // tokens if flat else 1
    return [flat[start : start + width] for start in range(0, len(flat), width)]
