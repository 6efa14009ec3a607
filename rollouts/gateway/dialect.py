"""What the three APIs have in common: each turns a request into messages and an exchange into an answer."""

import json
import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterator

from rollouts.chat.stop_strings import checked_stop_strings
from rollouts.chat.tool_calls import Tools
from rollouts.gateway.access import Access
from rollouts.gateway.fields import Fields, Json
from rollouts.gateway.output_format import format_instruction
from rollouts.gateway.refusals import Overflow, Refusal
from rollouts.gateway.toolbox import Toolbox
from rollouts.images.content import joined
from rollouts.policy import Exchange
from rollouts.types import Message


class Dialect(ABC):
    """One request. Making it reads the body, and raises `Refusal` for what is wrong there."""

    def __init__(self, body: Fields, access: Access) -> None:
        self.body, self.access = body, access
        self.streams = body.get("stream", bool, False)
        self.model = body.get("model", str, access.model)
        self.stop = _read_stop(body)
        self.toolbox = Toolbox()
        self.read_tools()
        self.messages = _with_instruction(_for_templates(self.read_messages()), format_instruction(body))
        has_tools = body.raw.get("tool_choice") not in ("none", {"type": "none"})
        self.tools: Tools = self.toolbox.listed if has_tools else []
        self.deferred_tools: Tools = self.toolbox.deferred if has_tools else []

    @abstractmethod
    def read_tools(self) -> None:
        """Into the toolbox, with their schemas untouched."""

    @abstractmethod
    def read_messages(self) -> list[Message]: ...

    @abstractmethod
    def answer(self, exchange: Exchange) -> Json: ...

    @abstractmethod
    def events(self, answer: Json) -> Iterator[str]:
        """The same answer as server-sent events."""

    @abstractmethod
    def overflow(self, tokens: int, window: int) -> Overflow: ...

    @staticmethod
    def error(refusal: Refusal) -> Json:
        """OpenAI's shape."""
        kind = "server_error" if refusal.code == "engine_failed" else "invalid_request_error"
        return {
            "error": {"message": refusal.message, "type": kind, "param": refusal.field, "code": refusal.code}
        }

    def error_event(self, refusal: Refusal) -> str:
        """For a stream whose status has been sent already."""
        return event(self.error(refusal))


def event(data: Json) -> str:
    name = f"event: {data['type']}\n" if "type" in data else ""
    return f"{name}data: {json.dumps(data)}\n\n"


def new_id(prefix: str) -> str:
    return f"{prefix}{secrets.token_hex(12)}"


def tool_call(id_: str, name: str, arguments: Json) -> Json:
    return {"id": id_, "type": "function", "function": {"name": name, "arguments": arguments}}


def called_functions(exchange: Exchange) -> list[Json]:
    """None if any call was malformed: the reply's content is then its whole text."""
    return [call["function"] for call in exchange.reply.message.get("tool_calls", [])]


def _read_stop(body: Fields) -> tuple[str, ...]:
    name = "stop" if body.raw.get("stop_sequences") is None else "stop_sequences"
    try:
        return () if body.raw.get(name) is None else checked_stop_strings(body.raw[name])
    except ValueError as error:
        raise body.bad(name, str(error)) from None


def _with_instruction(messages: list[Message], instruction: str) -> list[Message]:
    """In the system message, as tools are. At the end it would move with every turn, and so rewrite history."""
    if not instruction:
        return messages
    own = [each["content"] for each in messages[:1] if each["role"] == "system"]
    return [{"role": "system", "content": joined([*own, instruction], "\n\n")}, *messages[len(own) :]]


def _for_templates(messages: list[Message]) -> list[Message]:
    """Templates know no developer role, many take one system message only, and some name a result's tool."""
    ready: list[Message] = []
    names: dict[str, str] = {}
    for message in messages:
        names.update((call["id"], call["function"]["name"]) for call in message.get("tool_calls", []))
        if message["role"] == "developer":
            message = {**message, "role": "system"}
        elif message.get("tool_call_id") in names:
            message = {**message, "name": names[message["tool_call_id"]]}
        if len(ready) == 1 and ready[0]["role"] == message["role"] == "system":
            ready[0] = {
                "role": "system",
                "content": joined([ready[0]["content"], message["content"]], "\n\n"),
            }
        else:
            ready.append(message)
    return ready
