"""A trace token by token: what was sampled, how likely it was, by which version, and what carries loss."""

import codecs
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from rollouts.image_tokens import ImageSpan, to_stored
from rollouts.types import Call
from webapp.trajectories.models import Group
from webapp.trajectories.vocabularies import Speller

ALTERNATIVES = 5
MASKS = {
    "prompt": "Not sampled: no loss",
    "trained": "Carries loss",
    "pending": "Waits for the learner",
    "untrained": "Sampled, but carries no loss",
}


class Token(NamedTuple):
    id: int
    text: str
    """Empty if it only begins a character, which then belongs to the token that ends it."""
    mask: str
    call: int
    logprob: float | None = None
    version: int | None = None
    alternatives: Sequence[dict[str, Any]] = ()
    image: str | None = None
    """The hash of the image that it is a part of."""


def tokens_of(calls: list[Call], chain: list[int], status: str, speller: Speller | None) -> Iterator[Token]:
    """Of the trace whose calls are `chain`, in a group of that `status`."""
    decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def piece(id_: int) -> bytes:
        return (speller and speller(id_)) or f"[{id_}]".encode()

    seen = 0
    for index in chain:
        call, mask = calls[index], _mask(calls[index], status)
        ids, spans = to_stored(call.prompt_ids[seen:])
        images = {span.start + at: span.sha256 for span in spans for at in range(span.length)}
        for at, id_ in enumerate(ids):
            yield Token(id_, decoder.decode(piece(id_)), "prompt", index, image=images.get(at))
        for at, id_ in enumerate(call.output_ids):
            likeliest = zip(call.top_ids[at], call.top_logprobs[at], strict=True) if call.top_ids else ()
            alternatives = [
                {"id": other, "text": piece(other).decode(errors="backslashreplace"), "logprob": logprob}
                for other, logprob in sorted(likeliest, key=lambda pair: -pair[1])[:ALTERNATIVES]
            ]
            text = decoder.decode(piece(id_))
            yield Token(id_, text, mask, index, call.logprobs[at], call.versions[at], alternatives)
        seen = len(call.prompt_ids) + len(call.output_ids)


def gathered(tokens: list[Token], spans: list[ImageSpan]) -> list[tuple[Token, int]]:
    """Each with how many it stands for. An image's first stands for all its tiles, and the marks between them."""
    ends: dict[int, int] = {}
    for span in spans:
        ends[span.start if span.row == 0 or not ends else max(ends)] = span.start + span.length
    shown, at = [], 0
    while at < len(tokens):
        end = ends.get(at, at + 1)
        shown.append((tokens[at], end - at))
        at = end
    return shown


def _mask(call: Call, status: str) -> str:
    by_status: dict[str, str] = {Group.Status.TRAINED: "trained", Group.Status.FINISHED: "pending"}
    return by_status.get(status, "untrained") if call.trained else "untrained"
