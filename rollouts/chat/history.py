"""Recognises an earlier conversation in a request, however an agent has re-serialised it."""

import contextlib
import json
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rollouts.chat.argument_defaults import without_defaults
from rollouts.chat.json_values import comparable, read_json
from rollouts.chat.tool_calls import Tools
from rollouts.types import Call, Message, Reply


@dataclass(frozen=True)
class Exchange:
    """One call, with the messages that it was made of."""

    asked: list[Message]
    tools: Tools
    reply: Reply
    call: Call
    side_call: bool = False
    """Beside the task, as naming a session is, by the environment's `train_calls`."""
    stop_string: str | None = None
    """The one that ended the reply. The call's ids hold it, and the reply does not."""

    @property
    def conversation(self) -> list[Message]:
        return [*self.asked, self.reply.message]

    def as_repeated_in(self, messages: Sequence[Message]) -> list[Message]:
        """The conversation, with what the agent has added to a reply that a stop string ended."""
        said, sent = self.reply.message["content"], _text_of(messages[len(self.asked)])
        if self.stop_string is None or not isinstance(sent, str) or sent.strip() == said.strip():
            return self.conversation
        indent = said[: len(said) - len(said.lstrip())]
        return [*self.asked, {**self.reply.message, "content": indent + sent.lstrip()}]


@dataclass
class _Node:
    following: dict[Hashable, "_Node"] = field(default_factory=dict)
    ending_here: list[Exchange] = field(default_factory=list)
    stopped_next: list[Exchange] = field(default_factory=list)
    """Those that were asked this far, and whose reply a stop string ended."""


class History:
    """A rollout's exchanges in a tree of messages, so that a look-up reads a request once."""

    def __init__(self) -> None:
        self.exchanges: list[Exchange] = []
        self._root = _Node()

    def add(self, exchange: Exchange, deferred: Tools) -> None:
        self.exchanges.append(exchange)
        before = node = self._root
        for key in _path(exchange.conversation, exchange.tools, deferred):
            before, node = node, node.following.get(key) or node.following.setdefault(key, _Node())
        node.ending_here.append(exchange)
        if exchange.stop_string is not None:
            before.stopped_next.append(exchange)

    def repeated_by(self, messages: Sequence[Message], tools: Tools, deferred: Tools) -> Exchange | None:
        """The longest exchange whose request and reply begin these messages; among equals, the latest."""
        node, found = self._root, []
        for key in _path(messages, tools, deferred):
            found += [each for each in node.stopped_next if _extends(messages[len(each.asked)], each.reply)]
            if key not in node.following:
                break
            node = node.following[key]
            found += node.ending_here
        return next((each for each in reversed(found) if _same_reasoning(messages, each)), None)


def gist(message: Message, schemas: Mapping[str, Any] | None = None) -> Hashable:
    """What a message says, without ids, outer whitespace, reasoning or the spelling of arguments.

    With the tools' `schemas` by name, also without arguments that have their default value.
    """
    role = "system" if message["role"] == "developer" else message["role"]
    functions = (call.get("function", call) for call in message.get("tool_calls") or ())
    calls, content = tuple(_call_gist(each, schemas or {}) for each in functions), _text_of(message)
    return role, content.strip() if isinstance(content, str) else comparable(content), calls


def _text_of(message: Message) -> Any:
    content = message.get("content") or ""
    if isinstance(content, list) and all(isinstance(part, dict) and "text" in part for part in content):
        return "\n".join(str(part["text"]) for part in content)
    return content


def _call_gist(function: Message, schemas: Mapping[str, Any]) -> Hashable:
    name, arguments = function.get("name"), function.get("arguments") or {}
    if isinstance(arguments, str):
        with contextlib.suppress(ValueError):
            arguments = read_json(arguments)
    return name, comparable(without_defaults(arguments, schemas.get(str(name), {})))


def _path(messages: Sequence[Message], tools: Tools, deferred: Tools) -> list[Hashable]:
    functions = [tool.get("function", tool) for tool in [*tools, *deferred]]
    schemas = {each.get("name"): each.get("parameters") for each in functions}
    # Tools are compared as text, because the order of their keys shows in the prompt.
    return [json.dumps(tools, default=repr), *(gist(message, schemas) for message in messages)]


def _extends(sent: Message, reply: Reply) -> bool:
    """Agents put the stop string back, as smolagents does, and may add a note of their own."""
    if sent["role"] != "assistant" or sent.get("tool_calls") or reply.message.get("tool_calls"):
        return False
    return isinstance(text := _text_of(sent), str) and text.lstrip().startswith(
        reply.message["content"].strip()
    )


def _same_reasoning(messages: Sequence[Message], earlier: Exchange) -> bool:
    """Most clients drop reasoning, which is no edit. Sending other reasoning is one."""
    return all(
        not (sent := message.get("reasoning_content"))
        or sent.strip() == (recorded.get("reasoning_content") or "").strip()
        for message, recorded in zip(messages, earlier.conversation, strict=False)
    )
