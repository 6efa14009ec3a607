"""What a tool or an environment answers, as the model is shown it."""

import json
import sys
from typing import Any

from rollouts.images.content import Content, Part, joined, parts_of, text_of
from rollouts.images.marks import Marks, is_image
from rollouts.policy import Policy, sampler_of
from rollouts.redaction import shortened

LEFT_OUT = "[image left out]"


def sees_images(policy: Policy | None) -> bool:
    return policy is not None and sampler_of(policy).chat.sees_images


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else "" if value is None else json.dumps(value, ensure_ascii=False)


def as_content(value: Any) -> Content:
    """A JSON value as text, with each image that it holds in its place. A list with images is one of parts."""
    marks = Marks()
    if isinstance(value, list) and any(map(is_image, value)):
        texts = [each["text"] if _is_text_part(each) else each for each in value]
        return joined(marks.content(as_text(marks.put_in(each))) for each in texts)
    return marks.content(as_text(marks.put_in(value)))


def fitted(content: Content, policy: Policy | None, limit: int = sys.maxsize) -> Content:
    """With at most `limit` characters. A model that reads only text is told where an image was."""
    if isinstance(content, str) or not sees_images(policy):
        return shortened(text_of(content, image=LEFT_OUT), limit)
    pieces: list[str | Part] = []
    room = limit
    for part in parts_of(content):
        if part["type"] != "text":
            pieces.append(part)
        elif room >= 0:
            pieces.append(shortened(part["text"], room))
            room -= len(part["text"])
    return joined(pieces)


def _is_text_part(value: Any) -> bool:
    return isinstance(value, dict) and value.get("type") == "text" and isinstance(value.get("text"), str)
