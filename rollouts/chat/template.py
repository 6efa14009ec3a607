"""A chat template with its variables set, and the made-up conversations that show how it behaves."""

import re
from collections.abc import Mapping
from typing import Any

from rollouts.chat.tool_calls import Tools
from rollouts.errors import CoppiceError
from rollouts.types import Message

QUESTION: Message = {"role": "user", "content": "Go."}
ANSWER: Message = {"role": "assistant", "content": "Gone."}
FOLLOW_UP: Message = {"role": "user", "content": "Again."}
RESULT: Message = {"role": "tool", "name": "example", "content": "Done."}
_FUNCTION = {"name": "example", "arguments": {"text": "a"}}
CALL: Message = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"type": "function", "function": _FUNCTION}],
}
_PARAMETERS = {"type": "object", "properties": {"text": {"type": "string", "description": "Text."}}}
TOOLS: Tools = [
    {"type": "function", "function": {"name": "example", "description": "Listed.", "parameters": _PARAMETERS}}
]


class TemplateRefusal(CoppiceError):
    """The model's chat template cannot render a conversation."""


class Template:
    def __init__(self, tokenizer: Any, text: str | None, kwargs: Mapping[str, Any]) -> None:
        if not (text or tokenizer.chat_template):
            raise CoppiceError(
                f"Model '{tokenizer.name_or_path}' has no chat template. Give it one with the setting "
                "`chat_template`, or choose an instruction-tuned model."
            )
        self._tokenizer, self._text, self.kwargs = tokenizer, text, dict(kwargs)
        self.source = text or _as_one(tokenizer.chat_template)
        self.needs_parts = False
        """Whether it drops content that is a string, as some of vision-language models do."""
        if "Go." not in self.probe(QUESTION):
            self.needs_parts = True
            self.needs_parts = "Go." in self.probe(QUESTION)

    def unread_kwargs(self) -> list[str]:
        code = re.sub(r"\{#.*?(#\}|\Z)", "", self.source, flags=re.DOTALL)
        return [name for name in self.kwargs if not re.search(rf"\b{name}\b", code)]

    def apply(self, messages: list[Message], tools: Tools, *, prompts: bool = True) -> str:
        try:
            text: str = self._tokenizer.apply_chat_template(
                list(map(_in_parts, messages)) if self.needs_parts else messages,
                tools=tools or None,
                chat_template=self._text,
                add_generation_prompt=prompts,
                tokenize=False,
                **self.kwargs,
            )
        except Exception as error:
            roles = ", ".join(message["role"] for message in messages[:12])
            raise TemplateRefusal(
                f"The model's chat template refused a conversation ({roles}): {error}"
            ) from None
        return text

    def probe(self, *messages: Message, tools: Tools | None = None, prompts: bool = True) -> str:
        """What it writes, less whitespace. Nothing if it refuses."""
        try:
            return squeezed(self.apply(list(messages), tools or [], prompts=prompts))
        except TemplateRefusal:
            return ""


def _in_parts(message: Message) -> Message:
    if isinstance(content := message.get("content") or "", str):
        return message | {"content": [{"type": "text", "text": content}]}
    return message


def squeezed(text: str) -> str:
    return "".join(text.split())


def _as_one(templates: str | dict[str, str]) -> str:
    """A tokenizer may have a second template for conversations with tools."""
    if isinstance(templates, str):
        return templates
    default = templates.get("default", "").removesuffix("\n")
    if "tool_use" not in templates:
        return default
    with_tools = templates["tool_use"].removesuffix("\n")
    return "{% if tools %}\n" + with_tools + "{% else %}\n" + default + "{% endif %}"
