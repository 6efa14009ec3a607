"""Turns observations into what the model reads."""

import json
from typing import Any

from rollouts.errors import CoppiceError
from rollouts.prompts.templates import PROMPT_COLUMNS, opening_messages, render
from rollouts.providers.openenv.config import OpenEnvSettings
from rollouts.redaction import shortened
from rollouts.types import Message, Task

EMPTY: tuple[Any, ...] = (None, "", [], {})


def opening(
    config: OpenEnvSettings, task: Task, observation: dict[str, Any], instructions: str | None
) -> list[Message]:
    """The environment's prompt, then what `reset` gave. Failing both, the row's own conversation."""
    messages = [*task.messages, *as_messages(config, observation)]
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


def following(config: OpenEnvSettings, observation: dict[str, Any]) -> list[Message]:
    """What a step adds. An observation that repeats the whole conversation adds only what is new."""
    messages = as_messages(config, observation)
    replies = [index for index, message in enumerate(messages) if message["role"] == "assistant"]
    new = _alternating(messages[replies[-1] + 1 :] if replies else messages)
    return [{**message, "content": shortened(message["content"], config.max_result_chars)} for message in new]


def as_messages(config: OpenEnvSettings, observation: dict[str, Any]) -> list[Message]:
    value = _shown(config, observation)
    if value in EMPTY:
        return []
    if _is_conversation(value):
        return [{"role": message["role"], "content": message["content"]} for message in value]
    return [{"role": "user", "content": as_text(value)}]


def tool_output(observation: dict[str, Any]) -> str:
    match result := observation.get("result"):
        case {"content": [*blocks], **rest} if blocks and all(isinstance(block, dict) for block in blocks):
            text = "\n".join(block.get("text", f"[{block.get('type')}]") for block in blocks)
            return f"Error: {text}" if rest.get("is_error") else text
        case {"content": [], "data": data}:
            return as_text(data)
    return as_text(result)


def _shown(config: OpenEnvSettings, observation: dict[str, Any]) -> Any:
    if config.observation_template:
        try:
            return render(config.observation_template, observation)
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
    return "\n".join(f"{name}: {as_text(value)}" for name, value in fields.items())


def _fields(observation: dict[str, Any]) -> str:
    return f"The observation's fields are: {', '.join(observation)}."


def _is_conversation(value: Any) -> bool:
    return isinstance(value, list) and all(
        isinstance(each, dict) and isinstance(each.get("role"), str) and isinstance(each.get("content"), str)
        for each in value
    )


def _alternating(messages: list[Message]) -> list[Message]:
    """Joins neighbours of one role, which many chat templates refuse."""
    joined: list[Message] = []
    for message in messages:
        if joined and joined[-1]["role"] == message["role"] and message["role"] in ("system", "user"):
            joined[-1] = {**joined[-1], "content": f"{joined[-1]['content']}\n\n{message['content']}"}
        else:
            joined.append(message)
    return joined


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else "" if value is None else json.dumps(value, ensure_ascii=False)
