"""The errors that Coppice raises on purpose. Their messages are written for the user."""

from collections.abc import Mapping


class CoppiceError(Exception):
    """The root of every error whose message explains itself without a traceback."""


class InvalidInput(CoppiceError):
    """Something that the user gave is wrong. `problems` maps a dotted field name to what is wrong with it."""

    def __init__(self, problems: Mapping[str, str]) -> None:
        self.problems = dict(problems)
        super().__init__("\n".join(f"{field}: {text}" if field else text for field, text in problems.items()))


class TooLarge(InvalidInput):
    """Input past a stated limit."""


class InfrastructureError(CoppiceError):
    """A rollout failed for a reason that is not the model's doing. It is left unscored, never given 0."""


class Abandoned(InfrastructureError):
    """Whoever had claimed a rollout is gone. It is offered again, which uses up none of its retries."""


class ContextFull(CoppiceError):
    """The conversation leaves the model no room to reply."""


class OutOfMemory(CoppiceError):
    """The model, or a pass through it, does not fit on its device."""
