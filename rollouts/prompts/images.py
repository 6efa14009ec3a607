"""Puts the images of a row's columns into its conversation."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from rollouts.chat.json_values import read_json
from rollouts.errors import CoppiceError
from rollouts.images.content import IMAGE_KEYS, Part, as_reference, joined, normalized_messages
from rollouts.images.image import BadImage
from rollouts.images.references import hashes_in
from rollouts.prompts.columns import cell
from rollouts.types import Message, Row

TRL_COLUMNS = ("images", "image")


def images_of(row: Row, columns: Sequence[str]) -> list[Part]:
    """A cell may be empty, or hold a list."""
    found = []
    for column in columns:
        value = cell(row, column)
        if isinstance(value, str) and value.startswith(
            "["
        ):  # A spreadsheet's cell can hold a list only as JSON.
            with suppress(ValueError):
                value = read_json(value)
        try:
            found += [as_reference(each) for each in (value if isinstance(value, list) else [value]) if each]
        except BadImage as error:
            raise CoppiceError(f"column '{column}' holds no usable image. {str(error).rstrip('.')}") from None
    return found


def with_images(messages: list[Message], row: Row, columns: Sequence[str]) -> list[Message]:
    """They fill the conversation's empty image parts, as in TRL. Without any, they precede the first user's text."""
    if not columns and all(not isinstance(each.get("content"), list) for each in messages):
        return messages
    slots = sum(_is_slot(part) for each in messages for part in _parts(each))
    if slots and not columns:
        columns = [name for name in TRL_COLUMNS if row.get(name) is not None][:1]
    images = images_of(row, columns)
    if slots and slots != len(images):
        raise CoppiceError(
            f"its messages have {slots} empty image part(s), and {len(images)} image(s) to fill them were found "
            f"in {', '.join(map(repr, columns)) or 'prompt.images or an `images` column'}"
        )
    waiting = iter(images)
    filled = [
        each | {"content": [next(waiting) if _is_slot(part) else part for part in parts]}
        if (parts := _parts(each))
        else each
        for each in messages
    ]
    try:
        messages = normalized_messages(filled)
    except BadImage as error:
        raise CoppiceError(f"a message holds no usable image. {str(error).rstrip('.')}") from None
    placed = hashes_in(messages)
    if rest := [each for each in waiting if each["sha256"] not in placed]:
        first = next((place for place, each in enumerate(messages) if each["role"] == "user"), len(messages))
        if first == len(messages):
            messages.append({"role": "user", "content": ""})
        messages[first] = messages[first] | {"content": joined([*rest, messages[first]["content"]])}
    return messages


def _parts(message: Message) -> list[Any]:
    return content if isinstance(content := message.get("content"), list) else []


def _is_slot(part: Any) -> bool:
    is_image = isinstance(part, dict) and part.get("type") == "image"
    return is_image and all(part.get(key) is None for key in (*IMAGE_KEYS, "sha256"))
