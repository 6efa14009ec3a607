"""Turns the model's reply into a step environment's action."""

import json
import re
from typing import Any

from rollouts.errors import CoppiceError
from rollouts.providers.openenv.config import OpenEnvSettings
from rollouts.providers.openenv.episode import Rejected
from rollouts.rewards.builtin import END_OF_REASONING

_OBJECT_START = re.compile(r'\{\s*["}]')


def takes_tool_calls(schema: dict[str, Any]) -> bool:
    """MCP servers declare one of the two MCP actions, or the base class, which has no field of its own."""
    fields = _fields(schema)
    return not fields or fields.get("type", {}).get("const") in ("call_tool", "list_tools")


class ActionFormat:
    """The reply goes into `field`. Without one, it holds the whole action as JSON."""

    def __init__(self, config: OpenEnvSettings, schema: dict[str, Any]) -> None:
        self._schema, self._fields = schema, _fields(schema)
        self.field = config.action_field
        if self.field and self._fields and self.field not in self._fields:
            raise CoppiceError(
                f"The server's action has no field '{self.field}'. Its fields are: {', '.join(self._fields)}."
            )
        candidates = schema.get("required") or list(self._fields)
        if not self.field and not config.json_actions and len(candidates) == 1:
            self.field = candidates[0] if self._is_text(candidates[0]) else None

    @property
    def instructions(self) -> str | None:
        if self.field:
            return None
        kept = {key: self._schema[key] for key in ("required", "$defs") if key in self._schema}
        schema = json.dumps({"properties": self._fields, **kept}, ensure_ascii=False)
        return f"Reply with your action as one JSON object that fits this schema: {schema}"

    def read(self, reply: str) -> dict[str, Any]:
        *reasoned, answer = END_OF_REASONING.split(reply, maxsplit=1)  # A later one is part of the action.
        answer = answer.lstrip("\n") if reasoned else reply
        if not self.field:
            return _last_object(answer)
        if self._is_text(self.field):
            return {self.field: answer.strip() if "enum" in self._details(self.field) else answer}
        try:
            return {self.field: json.loads(answer)}
        except (ValueError, RecursionError):
            return {self.field: answer.strip()}  # The server says what is wrong with it.

    def _is_text(self, field: str) -> bool:
        details = self._details(field)
        types = {each.get("type", "string") for each in details.get("anyOf", [details])}
        return types - {"null"} == {"string"}

    def _details(self, field: str) -> dict[str, Any]:
        details: dict[str, Any] = self._fields.get(field, {})
        return self._schema.get("$defs", {}).get(details.get("$ref", "").rpartition("/")[2], details)


def _fields(schema: dict[str, Any]) -> dict[str, Any]:
    return {name: details for name, details in schema.get("properties", {}).items() if name != "metadata"}


def _last_object(text: str) -> dict[str, Any]:
    """Prose and code fences around it are allowed."""
    decoder, found, end = json.JSONDecoder(), None, 0
    while start := _OBJECT_START.search(text, end):
        try:
            found, end = decoder.raw_decode(text, start.start())
        except json.JSONDecodeError as error:
            end = max(error.pos, start.start() + 1)  # Past it, or a broken action's inner object would count.
        except (ValueError, RecursionError):
            break
    if found is None:
        raise Rejected("the reply holds no valid JSON object.")
    return found
