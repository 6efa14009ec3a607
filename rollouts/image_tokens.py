"""The ids of an image's tokens, which carry the image's identity.

A model gives every image the same placeholder id. Here each such token has a negative id instead, made of the image's
whole hash, the token's row among the image's features, and the placeholder. So whatever keys on ids (the prefix tree,
the KV cache, a call's parent) tells images apart, no two can collide, and a placeholder that was typed or sampled is an
ordinary token. These ids fit no array, so one that strays into a tensor or a column is an error.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

_ROW, _HASH = 32, 64
"""At which bit each begins."""
_FIELD = 2**32 - 1


class ImageSpan(NamedTuple):
    """A run of one image's tokens. An image that is cut into tiles has several, and its first has `row` 0."""

    start: int
    length: int
    row: int
    sha256: str


def image_ids(sha256: str, placeholder: int, count: int, row: int = 0) -> list[int]:
    base = int(sha256, 16) << _HASH | placeholder
    return [~(base | each << _ROW) for each in range(row, row + count)]


def plain_ids(ids: Sequence[int]) -> list[int]:
    """As the model's tokenizer and other programs know them."""
    return [each if each >= 0 else ~each & _FIELD for each in ids]


def image_spans(ids: Sequence[int]) -> list[ImageSpan]:
    if min(ids, default=0) >= 0:
        return []
    runs: list[list[int]] = []
    for place, each in enumerate(ids):
        if each < 0 and place and each == ids[place - 1] - (1 << _ROW):
            runs[-1][1] += 1
        elif each < 0:
            runs.append([place, 1, ~each])
    return [
        ImageSpan(start, length, bits >> _ROW & _FIELD, f"{bits >> _HASH:064x}")
        for start, length, bits in runs
    ]


def to_stored(ids: Sequence[int]) -> tuple[list[int], list[ImageSpan]]:
    """Of any stretch of ids. Text alone has no spans, and its ids stay as they are."""
    spans = image_spans(ids)
    return plain_ids(ids) if spans else list(ids), spans


def from_stored(ids: Sequence[int], spans: Iterable[Sequence[int | str]] | None) -> list[int]:
    """`spans` may have been through JSON."""
    restored = list(ids)
    for span in map(ImageSpan._make, spans or ()):
        restored[span.start : span.start + span.length] = image_ids(
            span.sha256, ids[span.start], span.length, span.row
        )
    return restored
