"""Replies that no model sampled, in the shape that rewards take."""

import re

from rollouts.rewards.base import Assignment
from rollouts.types import Call, Rollout

_TOKEN = re.compile(r"\w+|[^\w\s]")


def made_up_rollout(assignment: Assignment, reply: str) -> Rollout:
    """There is no tokenizer here, so each word or sign counts as one token, with the id 0."""
    count = len(_TOKEN.findall(reply))
    messages = [*assignment.opening, {"role": "assistant", "content": reply}]
    call = Call([], [0] * count, [0.0] * count, [0] * count, messages=messages)
    return Rollout([call], messages, reply)
