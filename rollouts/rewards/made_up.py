"""Replies that no model sampled, in the shape that rewards take."""

import re

from rollouts.environment import EnvironmentSpec
from rollouts.prompts.templates import is_plain_text, opening_messages
from rollouts.rewards.base import Assignment
from rollouts.types import Call, Rollout, Row

_TOKEN = re.compile(r"\w+|[^\w\s]")


def assignment_of(
    spec: EnvironmentSpec, row: Row, step: int = 0, total_steps: int | None = None
) -> Assignment:
    row = spec.respelled(row)
    opening = opening_messages(spec.prompt, row, from_columns=spec.provider.needs_prompt)
    return Assignment(row, opening, is_plain_text(spec.prompt, row), step, total_steps)


def made_up_rollout(assignment: Assignment, reply: str) -> Rollout:
    """There is no tokenizer here, so each word or sign counts as one token, with the id 0."""
    count = len(_TOKEN.findall(reply))
    call = Call([], [0] * count, [0.0] * count, [0] * count)
    return Rollout([call], [*assignment.opening, {"role": "assistant", "content": reply}], reply)
