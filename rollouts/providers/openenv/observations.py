"""Turns observations into what the model reads."""

import base64
import binascii
from contextlib import suppress
from typing import Any

import numpy as np
from PIL import Image as Pillow

from rollouts.errors import CoppiceError
from rollouts.images.content import Content, Part, as_reference, is_image_part, joined, normalized
from rollouts.images.image import is_image_file
from rollouts.images.marks import is_image
from rollouts.images.references import replaced
from rollouts.policy import Policy
from rollouts.prompts.templates import PROMPT_COLUMNS, opening_messages, render_content
from rollouts.providers.openenv.config import OpenEnvSettings
from rollouts.providers.results import LEFT_OUT, as_content, as_text, fitted, sees_images
from rollouts.redaction import shortened
from rollouts.types import Message, Task

EMPTY: tuple[Any, ...] = (None, "", [], {})
PIXEL_FIELDS = ("screenshot", "image", "pixels")
"""Only in these are rows of RGB values an image. Elsewhere they may be a game's board."""


def opening(
    config: OpenEnvSettings, task: Task, observation: dict[str, Any], instructions: str | None, policy: Policy
) -> list[Message]:
    """The environment's prompt, then what `reset` gave. Failing both, the row's own conversation."""
    shown = [each | {"content": fitted(each["content"], policy)} for each in as_messages(config, observation)]
    messages = [*task.messages, *shown]
    if all(message["role"] == "system" for message in messages):
        if all(task.row.get(column) is None for column in PROMPT_COLUMNS):
            raise CoppiceError(
                "The OpenEnv server's first observation is empty, so the model has nothing to answer. Write a "
                f"prompt, or an observation_template that reads this: {shortened(as_text(observation), 500)}"
            )
        messages += opening_messages(None, task.row)
    if instructions:
        messages.insert(int(messages[0]["role"] == "system"), {"role": "system", "content": instructions})
    return _alternating(messages)


def following(
    config: OpenEnvSettings, observation: dict[str, Any], policy: Policy | None = None
) -> list[Message]:
    """What a step adds. An observation that repeats the whole conversation adds only what is new."""
    messages = as_messages(config, observation)
    replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    new = _alternating(messages[replies[-1] + 1 :] if replies else messages)
    return [{**each, "content": fitted(each["content"], policy, config.max_result_chars)} for each in new]


def as_messages(config: OpenEnvSettings, observation: dict[str, Any]) -> list[Message]:
    value = _shown(config, with_images(observation))
    if value in EMPTY:
        return []
    if _is_conversation(value):
        return [{"role": message["role"], "content": normalized(message["content"])} for message in value]
    return [{"role": "user", "content": as_content(value)}]


def tool_output(observation: dict[str, Any], policy: Policy | None = None) -> Content:
    match result := observation.get("result"):
        case {"content": [*blocks], **rest} if blocks and all(isinstance(block, dict) for block in blocks):
            content = joined(_piece(block, policy) for block in blocks)
            return joined(["Error: ", content], "") if rest.get("is_error") else content
        case {"content": [], "data": data}:
            return as_content(with_images(data))
    return as_content(with_images(result))


def _piece(block: dict[str, Any], policy: Policy | None) -> str | Part:
    if is_image_part(block):
        return as_reference(block) if sees_images(policy) else LEFT_OUT
    return str(block.get("text", f"[{block.get('type')}]"))


def with_images(value: Any) -> Any:
    """Environments also send an image as bare base64, or as rows of pixels."""
    if isinstance(value, dict):
        value = value | {name: _from_pixels(value[name]) for name in PIXEL_FIELDS if name in value}
    return replaced(
        value, lambda each: each if is_image(each) else as_reference({"data": each}), _is_any_image
    )


def _is_any_image(value: Any) -> bool:
    if isinstance(value, str) and len(value) > 64:
        with suppress(binascii.Error, ValueError):
            if is_image_file(base64.b64decode(value[:16], validate=True)):
                return " " not in value
    return is_image(value)


def _from_pixels(value: Any) -> Any:
    match value:
        case [[[int(), int(), int()] | [int(), int(), int(), int()], *_], *_]:
            with suppress(ValueError, TypeError, OverflowError):
                return as_reference(Pillow.fromarray(np.array(value, dtype=np.uint8)))
    return value


def _shown(config: OpenEnvSettings, observation: dict[str, Any]) -> Any:
    if config.observation_template:
        try:
            return render_content(config.observation_template, observation, image_columns=observation)
        except CoppiceError as error:
            raise CoppiceError(f"In observation_template, {error}. {_fields(observation)}") from None
    if config.observation_field:
        if config.observation_field not in observation:
            raise CoppiceError(f"The observation has no '{config.observation_field}'. {_fields(observation)}")
        return observation[config.observation_field]
    fields = {name: value for name, value in observation.items() if name != "metadata" and value not in EMPTY}
    if _is_conversation(fields.get("messages")):
        return fields["messages"]
    if len(fields) == 1:
        return next(iter(fields.values()))
    return joined(joined([f"{name}: ", as_content(value)], "") for name, value in fields.items())


def _fields(observation: dict[str, Any]) -> str:
    return f"The observation's fields are: {', '.join(observation)}."


def _is_conversation(value: Any) -> bool:
    return isinstance(value, list) and all(
        isinstance(each, dict) and isinstance(each.get("role"), str) and _is_content(each.get("content"))
        for each in value
    )


def _is_content(value: Any) -> bool:
    return isinstance(value, str) or (isinstance(value, list) and any(map(is_image_part, value)))


def _alternating(messages: list[Message]) -> list[Message]:
    """Joins neighbours of one role, which many chat templates refuse."""
    turns: list[Message] = []
    for message in messages:
        if turns and turns[-1]["role"] == message["role"] and message["role"] in ("system", "user"):
            turns[-1] = {**turns[-1], "content": joined([turns[-1]["content"], message["content"]], "\n\n")}
        else:
            turns.append(message)
    return turns
