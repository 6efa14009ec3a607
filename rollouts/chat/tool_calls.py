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


class _Malformed(Exception):
    """Its text is for the model."""


def _exactly(text: str) -> re.Pattern[str]:
    return re.compile(re.escape(text))


class CallForm(ABC):
    signature: ClassVar[re.Pattern[str]]
    """How a template of this family writes the call `example(text="a")`, to its very end and less whitespace."""
    needs_ids: ClassVar[bool] = False
    moves_prose: ClassVar[bool] = False
    """Whether the template puts what was said before a call after that call's result."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def split(self, text: str, tools: Tools, *, begins_with_reasoning: bool) -> tuple[str, list[ToolCall]]:
        """A reply's prose and its tool calls. If one cannot be read, the text is kept whole as the prose."""
        # Only the first tag ends reasoning. A later one, or one without reasoning, may be in an argument.
        reasoned = begins_with_reasoning and "</think>" in text
        reasoning, closing, answer = text.partition("</think>") if reasoned else ("", "", text)
        prose, bodies = self._find(answer, tools)
        calls = [call for body in bodies for call in self._calls_in(body, tools)]
        if not calls or any(call.error for call in calls):
            return text, calls
        return (reasoning + closing + prose).strip(), calls

    def _calls_in(self, body: str | _Malformed, tools: Tools) -> list[ToolCall]:
        try:
            if isinstance(body, _Malformed):
                raise body
            return self._read(body, tools)
        except _Malformed as error:
            return [ToolCall("", {}, str(error))]

    def _parsed(self, text: str, field: dict[str, Any], tools: Tools) -> Any:
        """By transformers' response parser, which gives values the types that the tools' schemas ask for."""
        template = {"start_anchor": "<tool_call>", "fields": {"call": field}}
        try:
            typed = list(map(with_plain_types, tools))
            parsed = self._tokenizer.parse_response(text, template, prefix="", tools=typed)
            return read_json(json.dumps(parsed["call"]))
        except (ValueError, TypeError, KeyError, RecursionError) as error:
            cause = str(error).partition("\n")[0].rstrip(".")
            raise _Malformed(f"the tool call's parameters cannot be read: {cause}.") from None

    @abstractmethod
    def _find(self, text: str, tools: Tools) -> tuple[str, list[str | _Malformed]]:
        """The prose, and each stretch of text that holds calls."""

    @abstractmethod
    def _read(self, body: str, tools: Tools) -> list[ToolCall]: ...


class _TaggedForm(CallForm):
    tags: ClassVar[tuple[str, str]] = ("<tool_call>", "</tool_call>")

    def _find(self, text: str, tools: Tools) -> tuple[str, list[str | _Malformed]]:
        opening, closing = self.tags
        block = re.compile(rf"{re.escape(opening)}(.*?)({re.escape(closing)}|\Z)", re.DOTALL)
        cut_off = _Malformed(f"the tool call was cut off before {closing}.")
        return block.sub("", text), [body if end else cut_off for body, end in block.findall(text)]


class Hermes(_TaggedForm):
    """JSON between tags, as Hermes, Qwen2.5 and Qwen3 write it."""

    signature = _exactly('<tool_call>{"name":"example","arguments":{"text":"a"}}</tool_call>')

    def _read(self, body: str, tools: Tools) -> list[ToolCall]:
        return [_requested(_json(body), HERMES_EXAMPLE)]


class Phi(_TaggedForm):
    """A JSON list between tags, as Phi-4-mini writes it."""

    tags = ("<|tool_call|>", "<|/tool_call|>")

    def _read(self, body: str, tools: Tools) -> list[ToolCall]:
        return _listed(body, '<|tool_call|>[{"name": "...", "arguments": {...}}]<|/tool_call|>')


class QwenXml(_TaggedForm):
    """A tag for each parameter, as Qwen3-Coder and Qwen3.5 write it. The tool's schema gives the types."""

    signature = _exactly("<tool_call><function=example><parameter=text>a</parameter></function></tool_call>")
    _EXAMPLE = "<tool_call><function=NAME><parameter=KEY>VALUE</parameter></function></tool_call>"
    # transformers skips what it cannot read, which would run a tool with an argument missing.
    _WELL_FORMED = re.compile(
        r"\s*<function=([^<>\n]+)>((?>\s*<parameter=[^<>\n]+>(?:(?!\n<parameter=).)*?</parameter>)*)\s*</function>\s*",
        re.DOTALL,
    )
    # Only the template's own two newlines go: indentation matters to a tool that edits code.
    _PARAMETER = r"<parameter=(?P<key>[^<>\n]+)>\n?(?P<value>.*?)\n?</parameter>"

    def _read(self, body: str, tools: Tools) -> list[ToolCall]:
        if not (call := self._WELL_FORMED.fullmatch(body)):
            raise _Malformed(f"a tool call must look like {self._EXAMPLE}")
        field = {
            "open_pattern": r"<function=(?P<name>[^<>\n]+)>",
            "content": "xml-inline",
            "content_args": {"tag_pattern": self._PARAMETER},
            "transform": {"function": {"name": "{name}", "arguments": "{content}"}},
        }
        function = self._parsed(f"<function={call[1]}>{call[2]}</function>", field, tools)["function"]
        return [ToolCall(function["name"], function["arguments"])]


class Glm(QwenXml):
    """The name, and then a pair of tags for each parameter."""

    signature = _exactly("<tool_call>example<arg_key>text</arg_key><arg_value>a</arg_value></tool_call>")
    _EXAMPLE = "<tool_call>NAME<arg_key>KEY</arg_key><arg_value>VALUE</arg_value></tool_call>"
    _WELL_FORMED = re.compile(
        r"\s*([^\s<>{]+)((?>\s*<arg_key>[^<>]+</arg_key>\s*<arg_value>(?:(?!<arg_key>).)*?</arg_value>)*)\s*",
        re.DOTALL,
    )
    _PARAMETER = r"<arg_key>(?P<key>[^<>]+)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>"


class Gemma4(_TaggedForm):
    """Like JSON, with bare keys and a token for the quotes, between which nothing is escaped."""

    signature = _exactly('<|tool_call>call:example{text:<|"|>a<|"|>}<tool_call|>')
    tags = ("<|tool_call>", "<tool_call|>")
    needs_ids = True  # Without them, the template gives every result the last call's name.
    moves_prose = True
    _CALL = re.compile(r"\s*call:([^\s{]+)\s*(\{.*)", re.DOTALL)
    _KEY = re.compile(r'(?<=[{,])\s*+([^{}\[\],:"]++):')

    def _read(self, body: str, tools: Tools) -> list[ToolCall]:
        if not (call := self._CALL.fullmatch(body)) or body.count('<|"|>') % 2:
            raise _Malformed(
                'a tool call must look like <|tool_call>call:NAME{KEY:<|"|>TEXT<|"|>}<tool_call|>'
            )
        parts = call[2].split('<|"|>')
        parts[::2] = [
            self._KEY.sub(lambda key: f"{json.dumps(key[1].strip())}:", part) for part in parts[::2]
        ]
        parts[1::2] = map(json.dumps, parts[1::2])
        return [_named(call[1], "".join(parts))]


class Pythonic(_TaggedForm):
    """A list of Python calls, as LFM2 writes it."""

    signature = re.compile(r"""<\|tool_call_start\|>\[example\(text=["']a["']\)\]<\|tool_call_end\|>""")
    tags = ("<|tool_call_start|>", "<|tool_call_end|>")

    def _read(self, body: str, tools: Tools) -> list[ToolCall]:
        calls = self._parsed(f"<calls>{body}", {"open_pattern": "<calls>", "content": "python-call-list"}, [])
        return [ToolCall(call["name"], call["arguments"]) for call in calls]


class DeepSeek(_TaggedForm):
    """V3 and R1 write `function`, the name and fenced JSON. V3.1 writes only the name and the JSON."""

    tags = ("<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>")
    _CALL = re.compile(
        r"\s*<｜tool▁call▁begin｜>"
        r"(?:function<｜tool▁sep｜>([^\s<]+)\s*```json(.*)```\s*|([^\s<]+)<｜tool▁sep｜>(.*))",
        re.DOTALL,
    )

    def _read(self, body: str, tools: Tools) -> list[ToolCall]:
        *parts, rest = body.split("<｜tool▁call▁end｜>")
        calls = [call for part in parts if (call := self._CALL.fullmatch(part))]
        if not calls or len(calls) < len(parts) or rest.strip():
            raise _Malformed("a tool call must look like the example that follows the list of tools.")
        return [_named(call[1] or call[3], call[2] or call[4] or "") for call in calls]


class Mistral(CallForm):
    """After `[TOOL_CALLS]`, a JSON list in older models, and `name[ARGS]{...}` in newer. Either may have an id."""

    signature = re.compile(
        r'\[TOOL_CALLS\](\[\{"name":"example","arguments":\{"text":"a"\}(,"id":"\w+")?\}\]'
        r'|example(\[CALL_ID\]\w+)?\[ARGS\]\{"text":"a"\})'
    )
    needs_ids = True
    _CALL = re.compile(r"\s*([^\s\[]+)(?:\[CALL_ID\](\w+))?\[ARGS\](.*)", re.DOTALL)

    def _find(self, text: str, tools: Tools) -> tuple[str, list[str | _Malformed]]:
        prose, *bodies = text.split("[TOOL_CALLS]")
        return prose, [*bodies]

    def _read(self, body: str, tools: Tools) -> list[ToolCall]:
        if call := self._CALL.fullmatch(body):
            return [_named(call[1], call[3], call[2])]
        return _listed(body, '[TOOL_CALLS][{"name": "...", "arguments": {...}}]')


class Harmony(CallForm):
    """gpt-oss addresses its last message to the tool. `Channels` has reduced that message's header to the name."""

    signature = _exactly('to=functions.example<|channel|>commentaryjson<|message|>{"text":"a"}')
    _CALL = re.compile(r"^to=[^\s<]+<\|message\|>", re.MULTILINE)

    def _find(self, text: str, tools: Tools) -> tuple[str, list[str | _Malformed]]:
        call = self._CALL.search(text)
        return (text[: call.start()], [text[call.start() :]]) if call else (text, [])

    def _read(self, body: str, tools: Tools) -> list[ToolCall]:
        name, _, arguments = body.removeprefix("to=").partition("<|message|>")
        return [_named(name, arguments)]


class Llama3(CallForm):
    """A reply that is one JSON object and nothing else."""

    signature = _exactly('<|end_header_id|>{"name":"example","parameters":{"text":"a"}}')
    _OPENING = re.compile(r'<\|python_tag\|>|\{\s*"(name"|type"\s*:\s*"function")')

    def _find(self, text: str, tools: Tools) -> tuple[str, list[str | _Malformed]]:
        body = text.strip()
        return ("", [body.removeprefix("<|python_tag|>")]) if self._OPENING.match(body) else (text, [])

    def _read(self, body: str, tools: Tools) -> list[ToolCall]:
        match _json(body):
            case {"name": str(name), "parameters": dict(given)} | {
                "name": str(name),
                "arguments": dict(given),
            }:
                return [ToolCall(name, given)]
            case {"name": name} if all(name != tool.get("function", tool).get("name") for tool in tools):
                return []  # An answer in JSON that happens to have a name.
        raise _Malformed('a tool call must look like {"name": "...", "parameters": {...}}')


def _json(text: str) -> Any:
    try:
        return read_json(text)
    except ValueError as error:
        raise _Malformed(f"the tool call is not valid JSON: {error}.") from None


def _named(name: str, arguments: str, id_: str | None = None) -> ToolCall:
    if not isinstance(given := _json(arguments), dict):
        raise _Malformed("a tool call's arguments must be a JSON object.")
    return ToolCall(name, given, id=id_)


def _requested(request: Any, example: str) -> ToolCall:
    match request:
        case {"name": str(name), "arguments": dict(arguments), "id": str(id_)}:
            return ToolCall(name, arguments, id=id_)
        case {"name": str(name), "arguments": dict(arguments)}:
            return ToolCall(name, arguments)
        case {"name": str(name)} if len(request) == 1:
            return ToolCall(name, {})
    raise _Malformed(f"a tool call must look like {example}")


def _listed(body: str, example: str) -> list[ToolCall]:
    requests = _json(body)
    return [
        _requested(each, example)
        for each in (requests if isinstance(requests, list) and requests else [requests])
    ]
