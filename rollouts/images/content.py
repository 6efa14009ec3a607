"""A message's content: a string or, only when it has images, a list of text parts and references."""

from collections.abc import Iterable, Sequence
from typing import Any, TypeAlias

from PIL import Image as Pillow

from rollouts.images.image import BadImage, Image
from rollouts.images.recognising import is_reference
from rollouts.images.references import Reference, image_of, reference

Part: TypeAlias = dict[str, Any]
Content: TypeAlias = str | list[Part]
IMAGE_TYPES = ("image", "image_url", "input_image")
IMAGE_KEYS = ("image_url", "image", "url", "source", "data", "bytes", "path", "file_id")
"""Where the many kinds of image part hold theirs."""


def text_of(content: Any, *, image: str = "") -> str:
    """Its text parts, a line apart. `image` is written where an image stands."""
    if not isinstance(content, list):
        return "" if content is None else str(content)
    pieces = (image if is_image_part(part) else _text_in(part) for part in content)
    return "\n".join(piece for piece in pieces if piece)


def parts_of(content: Content | None) -> list[Part]:
    return content if isinstance(content, list) else [{"type": "text", "text": content}] if content else []


def joined(pieces: Iterable[Content | Part | None], separator: str = "\n") -> Content:
    """Texts, parts and whole contents as one content. `separator` goes between texts that meet."""
    given = list(pieces)
    if len(texts := [each for each in given if isinstance(each, str)]) == len(given):
        return separator.join(texts)
    parts: list[Part] = []
    for piece in given:
        for part in [piece] if isinstance(piece, dict) else parts_of(piece):
            if part["type"] == "text" and parts and parts[-1]["type"] == "text":
                parts[-1] = {"type": "text", "text": parts[-1]["text"] + separator + part["text"]}
            else:
                parts.append(part)
    return parts if any(part["type"] != "text" for part in parts) else text_of(parts)


def is_image_part(part: object) -> bool:
    return isinstance(part, Image | Pillow.Image) or (
        isinstance(part, dict) and part.get("type") in IMAGE_TYPES
    )


def as_reference(value: Any) -> Part:
    """Of a Pillow image, bytes, a `data:` URL, or an image part of OpenAI, Anthropic, MCP or transformers."""
    match value:
        case Reference():
            return value
        case Image():
            return Reference(value)
        case Pillow.Image():
            return Reference(Image.from_pillow(value))
        case bytes():
            return Reference(Image.from_bytes(value))
        case str():
            return Reference(Image.from_url(value))
        case {"sha256": str(sha256)} if is_reference(reference(sha256)):
            return reference(sha256)
        case {"data": str(data)} if not data.startswith("data:"):
            return as_reference(f"data:;base64,{data}")
        case dict():
            for key in IMAGE_KEYS:
                if value.get(key) is not None:
                    return as_reference(value[key])
    raise BadImage("An image part holds no image. Give it one as a data: URL.")


def normalized(content: Any) -> Any:
    """Content with images in the one form that is used inside. Any other is returned as it is."""
    if not isinstance(content, list) or not any(map(is_image_part, content)):
        return content
    for part in content:
        if not is_image_part(part) and _text_in(part) is None:
            kind = part.get("type") if isinstance(part, dict) else type(part).__name__
            raise BadImage(f"A message can hold text and images, and no part of type {str(kind)[:40]!r}.")
    return joined(as_reference(part) if is_image_part(part) else _text_in(part) for part in content)


def normalized_messages(messages: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    return [
        each | {"content": normalized(each["content"])} if isinstance(each.get("content"), list) else each
        for each in messages
    ]


def openai_messages(messages: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """With `image_url` parts that hold `data:` URLs."""
    return [
        each | {"content": list(map(_openai_part, each["content"]))}
        if isinstance(each.get("content"), list)
        else each
        for each in messages
    ]


def text_messages(messages: Sequence[dict[str, Any]], *, image: str = "") -> list[dict[str, Any]]:
    """For whatever reads only text."""
    return [
        each | {"content": text_of(each["content"], image=image)}
        if isinstance(each.get("content"), list)
        else each
        for each in messages
    ]


def _openai_part(part: Part) -> Part:
    return {"type": "image_url", "image_url": {"url": image_of(part).url}} if is_reference(part) else part


def _text_in(part: Any) -> str | None:
    text = part.get("text") if isinstance(part, dict) else part
    return text if isinstance(text, str) else None
