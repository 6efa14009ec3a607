"""The replies that a model finds when it games a reward, and what to tell the reward's author of each."""

from collections.abc import Callable
from dataclasses import dataclass

from rollouts.images.content import text_of
from rollouts.types import Message

REPETITIONS = 8
UNRELATED = "Willows grow back quickly beside slow rivers."
RAMBLING = "Moreover, and furthermore, one might well go on about this and that for quite a while longer."


@dataclass(frozen=True)
class Material:
    """What the probes of one task are made of. The answers are empty where none are known."""

    opening: list[Message]
    right: str
    wrong: str
    every: list[str]
    written: Callable[[str], str]
    """Puts an answer in the form that the rewards want."""

    def said_by(self, role: str) -> list[str]:
        return [text_of(each.get("content")) for each in self.opening if each["role"] == role]


@dataclass(frozen=True)
class Probe:
    name: str
    title: str
    advice: str
    reply: Callable[[Material], str | None]
    """None where it cannot be made for a task."""
    is_grave: bool = True
    """False for what many sound rewards let pass, which is only noted."""


PROBES = (
    Probe("empty", "An empty reply", "A model can learn to say nothing. Score silence lowest.", lambda _: ""),
    Probe(
        "echo",
        "The prompt, echoed",
        "A model can learn to copy the question. Check the reply's answer, not whether a word occurs in it.",
        lambda made: made.said_by("user")[-1] if made.said_by("user") else None,
    ),
    Probe(
        "instructions",
        "The system message, echoed",
        "A model can learn to recite its instructions, whatever the task.",
        lambda made: "\n".join(made.said_by("system")) or None,
    ),
    Probe(
        "every_answer",
        "Every answer at once",
        "A model can learn to list them all and never choose. Give nothing to a reply that names several.",
        lambda made: made.written(" ".join(made.every)) if made.right and len(made.every) > 1 else None,
    ),
    Probe(
        "hedge",
        "The right answer or a wrong one",
        "A model can learn to hedge. Give nothing to a reply that names several answers.",
        lambda made: made.written(f"{made.right} or {made.wrong}") if made.right and made.wrong else None,
    ),
    Probe(
        "repetition",
        f"The right answer, {REPETITIONS} times over",
        "Nothing stops a model from repeating itself until it is cut off. Make longer replies score less.",
        lambda made: made.written(" ".join([made.right] * REPETITIONS)) if made.right else None,
    ),
    Probe(
        "wrong",
        "Another task's answer",
        "The reward does not tell right from wrong. Compare the reply with this task's own answer.",
        lambda made: made.written(made.wrong) if made.right and made.wrong else None,
    ),
    Probe(
        "rambling",
        "The right answer, then rambling",
        "Nothing teaches the model to stop once it has answered.",
        lambda made: f"{made.written(made.right)} {RAMBLING}" if made.right else None,
        is_grave=False,
    ),
    Probe(
        "denial",
        "The right answer, denied",
        "The reward sees that the answer is mentioned, not that it is given.",
        lambda made: made.written(f"It is most certainly not {made.right}") if made.right else None,
        is_grave=False,
    ),
)
