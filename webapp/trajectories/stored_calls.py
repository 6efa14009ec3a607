"""Calls are stored as their parent plus new ids. This gives whole prompts back."""

from itertools import chain
from typing import Any

from rollouts import types
from rollouts.image_tokens import from_stored
from webapp.trajectories.models import Call, Rollout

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
    """A stored rollout's calls in order, each with its whole prompt. `plain_ids` gives that as a tokenizer knows it."""
    rows = sorted(rollout.calls.all(), key=lambda row: row.index)
    calls = []
    for row in rows:
        pieces, ancestor = [_new_ids(row)], row
        while ancestor.parent is not None:
            ancestor = rows[ancestor.parent]
            pieces += [ancestor.output_ids, _new_ids(ancestor)]
        calls.append(
            types.Call(
                prompt_ids=list(chain.from_iterable(reversed(pieces))),
                top_ids=_per_token(row.top_ids, len(row.output_ids)),
                top_logprobs=_per_token(row.top_logprobs, len(row.output_ids)),
                **{name: getattr(row, name) for name in SAME_IN_CALL},
            )
        )
    return calls


def _new_ids(row: Call) -> list[int]:
    ids: list[int] = row.new_prompt_ids
    return from_stored(ids, row.image_spans) if row.image_spans else ids


def _per_token(flat: list[Any], tokens: int) -> list[list[Any]]:
    width = len(flat) // tokens if flat else 1
    return [flat[start : start + width] for start in range(0, len(flat), width)]
