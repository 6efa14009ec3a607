"""What rewards are told of a task. A run, a rescore, the bench and the probes all come through here."""

from rollouts.environment import EnvironmentSpec
from rollouts.images.references import ImageSource
from rollouts.prompts.templates import is_plain_text, opening_messages
from rollouts.providers.single_turn import SingleTurnConfig
from rollouts.rewards.base import Assignment
from rollouts.types import Message, Row


def assignment_of(
    spec: EnvironmentSpec,
    row: Row,
    step: int = 0,
    total_steps: int | None = None,
    opening: list[Message] | None = None,
    images: ImageSource | None = None,
) -> Assignment:
    """Give the `opening` where it has been rendered already."""
    row = spec.respelled(row)
    if opening is None:
        opening = opening_messages(spec.prompt, row, from_columns=spec.provider.needs_prompt)
    is_single_turn = isinstance(spec.provider, SingleTurnConfig)
    return Assignment(
        row, opening, is_plain_text(spec.prompt, row), step, total_steps, is_single_turn, images
    )
