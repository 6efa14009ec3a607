"""Tools and their calls as plain text, for templates that do not write them."""

import json
from dataclasses import dataclass
from typing import Any, Literal

from rollouts.types import Message

GUIDE = ("You can use these tools:\n", "\nTo use one, reply with ")
RESULT_TAGS = ("<tool_response>\n", "\n</tool_response>")


@dataclass(frozen=True)
class Spelling:
    """It is only data, so that `portable.py` can say the same in Jinja."""

    call: tuple[str, str, str]
    """What stands before a call's name, before its arguments, and after them."""
    calls: tuple[str, str, str]
    """What stands before, between and after a reply's calls."""
    after_prose: str = ""
    keywords: bool = False
    """Whether arguments are `key=value`, and not one JSON object."""
    listing: Literal["guide", "template", "system_field"] = "guide"
    """Where the tools go: into the system message's text, to the template, or into that message's `tools`."""
    results_as_user: bool = False

    @property
    def example(self) -> str:
        before, middle, after = self.call
        return f"{self.calls[0]}{before}...{middle}{{...}}{after}{self.calls[2]}"

    def spell_out(
        self, messages: list[Message], tools: list[dict[str, Any]]
    ) -> tuple[list[Message], list[dict[str, Any]]]:
        """The same conversation with its calls in the assistant's text, and the tools left to the template."""
        plain: list[Message] = []
        previous_role = None
        for message in messages:
            role, content = message["role"], message.get("content") or ""
            if role == "tool" and self.results_as_user:
                if previous_role == "tool":
                    plain[-1]["content"] += "\n" + content.join(RESULT_TAGS)
                else:
                    plain.append({"role": "user", "content": content.join(RESULT_TAGS)})
            elif calls := message.get("tool_calls"):
                before, between, after = self.calls
                written = between.join(self._written(call.get("function", call)) for call in calls)
                prose = content and content + self.after_prose
                plain.append({"role": role, "content": prose + before + written + after})
            else:
                plain.append({"role": role, "content": content})
            previous_role = role
        if not tools or self.listing == "template":
            return plain, tools
        own = [plain.pop(0)["content"]] if plain and plain[0]["role"] == "system" else []
        functions = [tool.get("function", tool) for tool in tools]
        if self.listing == "system_field":
            return [{"role": "system", "content": "".join(own), "tools": _json(functions)}, *plain], []
        guide = "\n".join(map(_json, functions)).join(GUIDE) + self.example
        return [{"role": "system", "content": "\n\n".join([*own, guide])}, *plain], []

    def _written(self, function: dict[str, Any]) -> str:
        before, middle, after = self.call
        arguments = function.get("arguments", {})
        if self.keywords and isinstance(arguments, dict):
            given = ", ".join(f"{key}={_json(value)}" for key, value in arguments.items())
        else:
            given = _json(arguments)
        return before + _json(function.get("name", ""))[1:-1] + middle + given + after


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
