"""Reads a row as a demonstration: a conversation whose assistant turns are to be learnt."""

from collections.abc import Sequence

from rollouts.chat.json_values import read_json
from rollouts.environment import EnvironmentSpec
from rollouts.errors import CoppiceError
from rollouts.images.content import text_of
from rollouts.images.references import hashes_in
from rollouts.prompts.columns import column_of
from rollouts.prompts.images import with_images
from rollouts.prompts.templates import (
    Prompt,
    as_messages,
    messages_for_agent,
    render_content,
    template_columns,
)
from rollouts.types import Message, Row, Task

CONVERSATION_COLUMNS = ("messages", "conversations")
PLAIN_PROVIDERS = ("single_turn", "tools", "reasoning_gym")
"""Those whose prompts and tools are known without an agent or a server."""
NONE_FOUND = (
    "Set the environment's prompt.assistant, or give the rows a 'messages' column with the assistant's turns."
)


def for_demonstrations(spec: EnvironmentSpec, columns: Sequence[str]) -> EnvironmentSpec:
    """How a dataset that a run names for its demonstrations is read: whole conversations need no prompt."""
    known = {column.casefold() for column in columns}
    if not has_conversations(columns):
        hidden = [column for column in spec.hidden_columns if column.casefold() in known]
        return spec.model_copy(update={"rewards": [], "hidden_columns": hidden})
    # Every rollout of these providers begins with the system prompt. An agent's conversations have their own.
    system = spec.prompt.system if spec.prompt and spec.provider.kind in PLAIN_PROVIDERS else None
    fits = system and all(column.casefold() in known for column in template_columns(system))
    images = [
        name for name in (spec.prompt.images if spec.prompt else ()) if column_of(name.casefold(), known)
    ]
    return EnvironmentSpec(
        prompt=Prompt(system=system if fits else None, images=images) if fits or images else None
    )


def has_conversations(columns: Sequence[str]) -> bool:
    return any(column.casefold() in CONVERSATION_COLUMNS for column in columns)


def conversation_of(prompt: Prompt | None, task: Task, row: Row) -> list[Message]:
    """It ends with the last turn to be learnt."""
    if prompt and prompt.assistant:
        empty = [name for name in sorted(template_columns(prompt.assistant)) if row.get(name) in (None, "")]
        reply = render_content(prompt.assistant, row)
        if not text_of(reply, image="image").strip() or (empty and "{%" not in prompt.assistant):
            raise CoppiceError(f"It has no value for prompt.assistant{f' in {empty[0]!r}' if empty else ''}.")
        messages = [*messages_for_agent(task), {"role": "assistant", "content": reply}]
    else:
        messages = _from_column(task, row, prompt.images if prompt else ())
    while messages and not is_learnt(messages[-1]):
        messages.pop()
    if not messages:
        raise CoppiceError(f"It has no assistant turn to learn. {NONE_FOUND}")
    first = next(place for place, each in enumerate(messages) if is_learnt(each))
    if all(each["role"] == "system" for each in messages[:first]):
        raise CoppiceError("Its reply answers nothing. Set the environment's prompt.user.")
    if hashes_in([each for each in messages if is_learnt(each)]):
        raise CoppiceError("An assistant turn holds an image, and a model can learn to write only text.")
    return _with_plain_calls(messages)


def is_learnt(message: Message) -> bool:
    """`weight` is OpenAI's mark, in data for fine-tuning, of a turn that is only context."""
    return message["role"] == "assistant" and message.get("weight", 1) != 0


def _from_column(task: Task, row: Row, image_columns: Sequence[str]) -> list[Message]:
    column = next((name for name in CONVERSATION_COLUMNS if row.get(name) is not None), None)
    messages = as_messages(row[column], column) if column else []
    if messages and messages[0]["role"] == "assistant":
        return [*task.messages, *with_images(messages, row, ())]
    messages = messages and with_images(messages, row, image_columns)
    if messages and task.messages and task.messages[0]["role"] == "system":  # As a rollout would begin.
        return [task.messages[0], *messages[messages[0]["role"] == "system" :]]
    return messages


def _with_plain_calls(messages: list[Message]) -> list[Message]:
    """As the gateway would pass them on: arguments as objects, and each result with its tool's name."""
    names: dict[str, str] = {}
    plain = []
    for message in messages:
        message = {"content": "", **message}
        if calls := message.pop("tool_calls", None):
            message["tool_calls"] = list(map(_plain_call, calls))
            names |= {each["id"]: each["function"]["name"] for each in message["tool_calls"] if "id" in each}
        if name := names.get(message.get("tool_call_id", "")):
            message["name"] = name
        plain.append(message)
    return plain


def _plain_call(call: Message) -> Message:
    try:
        function = call.get("function") or call
        arguments = function.get("arguments") or {}
        arguments = dict(read_json(arguments) if isinstance(arguments, str) else arguments)
        own_id = {"id": str(call["id"])} if call.get("id") else {}
        return {
            **own_id,
            "type": "function",
            "function": {"name": str(function["name"]), "arguments": arguments},
        }
    except (AttributeError, KeyError, TypeError, ValueError):
        raise CoppiceError(
            "One of its tool calls lacks a name, or has arguments that are no JSON object."
        ) from None
