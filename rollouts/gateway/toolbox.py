"""A request's tools. Chat templates know only functions, so each other kind is shown to the model as one."""

import json
from typing import Literal, NamedTuple

from rollouts.chat.tool_calls import Tools
from rollouts.gateway.fields import Fields, Json

Kind = Literal["function", "custom", "tool_search"]


class Origin(NamedTuple):
    """What the agent knows a tool as."""

    kind: Kind
    name: str
    namespace: str = ""

    @property
    def shown_name(self) -> str:
        """`functions` is OpenAI's default namespace. Not every family's call syntax takes a dot in a name."""
        is_plain = self.namespace in ("", "functions")
        return self.name if is_plain else f"{self.namespace.rstrip('_')}__{self.name}"


class Toolbox:
    def __init__(self) -> None:
        self.listed: Tools = []
        self.deferred: Tools = []
        """Shown where the conversation loads them. Listing them would change the start of the prompt."""
        self._origins: dict[str, Origin] = {}

    def add(self, origin: Origin, function: Json, *, deferred: bool = False) -> None:
        self._origins[origin.shown_name] = origin
        (self.deferred if deferred else self.listed).append({"type": "function", "function": function})

    def origin_of(self, name: str) -> Origin:
        """A name that the model made up is the agent's to refuse."""
        return self._origins.get(name, Origin("function", name))

    def definition_of(self, name: str) -> str:
        known = (tool["function"] for tool in [*reversed(self.deferred), *self.listed])
        return json.dumps(
            next((each for each in known if each["name"] == name), {"name": name}), ensure_ascii=False
        )


def checked_function(function: Fields) -> Json:
    function.need("name", str)
    function.get("description", str, "")
    function.object("parameters")
    return function.raw


def custom_as_function(tool: Fields) -> Json:
    """A custom (freeform) tool takes one text. Its grammar is shown, and not enforced."""
    about = "The tool's whole input, as plain text."
    form = tool.object("format")
    grammar = form.object("grammar") if "grammar" in form.raw else form
    if definition := grammar.get("definition", str, ""):
        about += f" It must match this {grammar.get('syntax', str, 'lark')} grammar:\n{definition}"
    properties = {"input": {"type": "string", "description": about}}
    return {
        "name": tool.need("name", str),
        "description": tool.get("description", str, ""),
        "parameters": {"type": "object", "properties": properties, "required": ["input"]},
    }


def custom_input(arguments: Json) -> str:
    """Other arguments than were asked for go to the tool as they are, so that it tells the model."""
    text = arguments.get("input")
    return text if isinstance(text, str) else json.dumps(arguments, ensure_ascii=False)
