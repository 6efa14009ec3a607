"""The forms in which model families write tool calls, and how each is read."""

import json
import re
from abc import ABC, abstractmethod
from typing import Any, ClassVar

from rollouts.chat.json_values import read_json
from rollouts.chat.parameter_types import with_plain_types
from rollouts.types import ToolCall

Tools = list[dict[str, Any]]
HERMES_EXAMPLE = '<tool_call>{"name": "...", "arguments": {...}}</tool_call>'
_BLOCK = re.compile(r"<tool_call>(.*?)(</tool_call>|\Z)", re.DOTALL)


class CallForm(ABC):
    signature: ClassVar[str]
    """How a template of this family writes the call `example(text="a")`, less whitespace."""

    def split(self, text: str, tools: Tools, *, begins_with_reasoning: bool) -> tuple[str, list[ToolCall]]:
        """A reply's prose and its tool calls. If one cannot be read, the text is kept whole as the prose."""
        # Only the first tag ends reasoning. A later one, or one without reasoning, may be in an argument.
        reasoned = begins_with_reasoning and "</think>" in text
        reasoning, closing, answer = text.partition("</think>") if reasoned else ("", "", text)
        prose, calls = self._find(answer, tools)
        if not calls or any(call.error for call in calls):
            return text, calls
        return (reasoning + closing + prose).strip(), calls

    @abstractmethod
    def _find(self, text: str, tools: Tools) -> tuple[str, list[ToolCall]]: ...


class _TaggedForm(CallForm):
    def _find(self, text: str, tools: Tools) -> tuple[str, list[ToolCall]]:
        calls = [
            self._read(body, tools) if end else _unreadable("the tool call was cut off before </tool_call>.")
            for body, end in _BLOCK.findall(text)
        ]
        return _BLOCK.sub("", text), calls

    @abstractmethod
    def _read(self, body: str, tools: Tools) -> ToolCall: ...


class Hermes(_TaggedForm):
    """JSON between tags, as Hermes, Qwen2.5 and Qwen3 write it."""

    signature = '<tool_call>{"name":"example","arguments":{"text":"a"}}</tool_call>'

    def _read(self, body: str, tools: Tools) -> ToolCall:
        try:
            request = read_json(body)
        except ValueError as error:
            return _unreadable(f"the tool call is not valid JSON: {error}.")
        match request:
            case {"name": str(name), "arguments": dict(arguments)}:
                return ToolCall(name, arguments)
            case {"name": str(name)} if len(request) == 1:
                return ToolCall(name, {})
        return _unreadable(f"a tool call must look like {HERMES_EXAMPLE}")


class QwenXml(_TaggedForm):
    """A tag for each parameter, as Qwen3-Coder and Qwen3.5 write it. The tool's schema gives the types."""

    signature = "<tool_call><function=example><parameter=text>a</parameter></function></tool_call>"
    # transformers skips what it cannot read, which would run a tool with an argument missing.
    _WELL_FORMED = re.compile(
        r"\s*<function=[^<>\n]+>(?>\s*<parameter=[^<>\n]+>(?:(?!\n<parameter=).)*?</parameter>)*\s*</function>\s*",
        re.DOTALL,
    )
    _RESPONSE_TEMPLATE: ClassVar[dict[str, Any]] = {
        "start_anchor": "<tool_call>",
        "fields": {
            "call": {
                "open_pattern": r"<function=(?P<name>[^<>\n]+)>",
                "content": "xml-inline",
                # Only the template's own two newlines go: indentation matters to a tool that edits code.
                "content_args": {
                    "tag_pattern": r"<parameter=(?P<key>[^<>\n]+)>\n?(?P<value>.*?)\n?</parameter>"
                },
                "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
            }
        },
    }

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def _read(self, body: str, tools: Tools) -> ToolCall:
        if not self._WELL_FORMED.fullmatch(body):
            return _unreadable(
                "a tool call must look like "
                "<tool_call><function=NAME><parameter=KEY>VALUE</parameter></function></tool_call>"
            )
        try:
            parsed = self._tokenizer.parse_response(
                body, self._RESPONSE_TEMPLATE, prefix="", tools=list(map(with_plain_types, tools))
            )
            function = parsed["call"]["function"]
            return ToolCall(function["name"], read_json(json.dumps(function["arguments"])))
        except (ValueError, TypeError, RecursionError) as error:
            return _unreadable(f"the tool call's parameters cannot be read: {error}.")


class Llama3(CallForm):
    """A reply that is one JSON object and nothing else."""

    signature = '<|end_header_id|>{"name":"example","parameters":{"text":"a"}}'
    _OPENING = re.compile(r'<\|python_tag\|>|\{\s*"(name"|type"\s*:\s*"function")')

    def _find(self, text: str, tools: Tools) -> tuple[str, list[ToolCall]]:
        body = text.strip()
        if not self._OPENING.match(body):
            return text, []
        try:
            request = read_json(body.removeprefix("<|python_tag|>"))
        except ValueError as error:
            return "", [_unreadable(f"the tool call is not valid JSON: {error}.")]
        match request:
            case {"name": str(name), "parameters": dict(given)} | {
                "name": str(name),
                "arguments": dict(given),
            }:
                return "", [ToolCall(name, given)]
            case {"name": name} if all(name != tool.get("function", tool).get("name") for tool in tools):
                return text, []  # An answer in JSON that happens to have a name.
        return "", [_unreadable('a tool call must look like {"name": "...", "parameters": {...}}')]


def _unreadable(why: str) -> ToolCall:
    return ToolCall("", {}, why)
