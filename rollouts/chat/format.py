"""A tokenizer's chat template, used so that sampled text is never tokenised again."""

import re
from collections.abc import Iterable
from typing import Any

from rollouts.chat.encoder import Encoder
from rollouts.chat.fallback import late_roles_as_user, spell_out_tools
from rollouts.chat.pieces import pieces_of
from rollouts.chat.tool_calls import CallForm, Hermes, Llama3, QwenXml, Tools
from rollouts.errors import CoppiceError
from rollouts.types import Call, Message, Reply

_QUESTION: Message = {"role": "user", "content": "Go."}


class TemplateRefusal(CoppiceError):
    """The model's chat template cannot render a conversation."""


class ChatFormat:
    def __init__(self, tokenizer: Any, stop_ids: Iterable[int] = ()) -> None:
        if not tokenizer.chat_template:
            raise CoppiceError(
                f"Model '{tokenizer.name_or_path}' has no chat template. Choose an instruction-tuned model, "
                "or a folder with a chat_template.jinja."
            )
        self._tokenizer = tokenizer
        self.stop_ids = frozenset({*stop_ids, tokenizer.eos_token_id} - {None})
        self._encode = Encoder(tokenizer, self.stop_ids)
        stop_texts = (re.escape(self.decode([token])) for token in self.stop_ids)
        self._stop_text = re.compile("|".join(stop_texts) or "(?!)")
        self._native_form = self._probe_call_form()
        self._form = self._native_form or Hermes()
        pondering = {"role": "assistant", "content": "Gone.", "reasoning_content": "Pondered."}
        self._separates_reasoning = "Pondered.</think>" in self._probe([_QUESTION, pondering], [])
        self._opens_reasoning = self._probe([_QUESTION], []).endswith("<think>")
        self._first_only_roles = {role for role in ("system", "developer") if not self._shows_late(role)}

    def render(self, messages: list[Message], tools: Tools) -> list[int]:
        return self._encode(self._text(messages, tools))

    def ids_after(
        self, call: Call, reply_index: int, messages: list[Message], tools: Tools
    ) -> list[int] | None:
        """The template's ids for all that follows `call`, whose reply is `messages[reply_index]`.

        None if the template rewrites history, as those do that drop earlier reasoning.
        """
        before, whole = self._text(messages[:reply_index], tools), self._text(messages, tools)
        if not whole.startswith(before):
            return None
        rest = whole[len(before) :]
        # A reply may spell out a stop token in ordinary tokens, and that does not end its turn.
        spelled = len(self._stop_text.findall(self._reply_text(call)))
        ends = list(self._stop_text.finditer(rest))[spelled:]
        if not ends or not _shows(rest[: ends[0].start()], messages[reply_index]):
            return None
        return self._encode(rest[ends[0].end() if call.finish_reason == "stop" else ends[0].start() :])

    def parse(self, call: Call, tools: Tools) -> Reply:
        text = self._reply_text(call)
        reasoning, answer = self._split_reasoning(text)
        kept_reasoning = reasoning is None and self._begins_with_reasoning(text)
        content, tool_calls = (
            self._form.split(answer, tools, begins_with_reasoning=kept_reasoning) if tools else (answer, [])
        )
        message: Message = {"role": "assistant", "content": content}
        if reasoning is not None:
            message["reasoning_content"] = reasoning
        if tool_calls and not any(each.error for each in tool_calls):
            functions = ({"name": each.name, "arguments": each.arguments} for each in tool_calls)
            message["tool_calls"] = [{"type": "function", "function": function} for function in functions]
        return Reply(text, message, tool_calls, call.finish_reason)

    def decode(self, ids: list[int]) -> str:
        text: str = self._tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)
        return text

    def pieces(self) -> list[bytes]:
        return pieces_of(self._tokenizer)

    def _split_reasoning(self, text: str) -> tuple[str | None, str]:
        """Where the template has no field for reasoning, it stays in the content, or it would be lost."""
        if not (self._separates_reasoning and self._begins_with_reasoning(text)):
            return None, text
        reasoning, _, answer = text.partition("</think>")
        return reasoning.strip().removeprefix("<think>").strip(), answer.lstrip("\n")

    def _begins_with_reasoning(self, text: str) -> bool:
        return self._opens_reasoning or text.lstrip().startswith("<think>")

    def _reply_text(self, call: Call) -> str:
        return self.decode(call.output_ids[:-1] if call.finish_reason == "stop" else call.output_ids)

    def _text(self, messages: list[Message], tools: Tools) -> str:
        uses_tools = tools or any(
            message["role"] == "tool" or "tool_calls" in message for message in messages
        )
        if uses_tools and not self._native_form:
            messages, tools = spell_out_tools(messages, tools), []
        return self._apply_template(late_roles_as_user(messages, self._first_only_roles), tools)

    def _apply_template(self, messages: list[Message], tools: Tools) -> str:
        try:
            text: str = self._tokenizer.apply_chat_template(
                messages, tools=tools or None, add_generation_prompt=True, tokenize=False
            )
        except Exception as error:
            roles = ", ".join(message["role"] for message in messages[:12])
            raise TemplateRefusal(
                f"The model's chat template refused a conversation ({roles}): {error}"
            ) from None
        return text

    def _probe(self, messages: list[Message], tools: Tools) -> str:
        try:
            return _squeezed(self._apply_template(messages, tools))
        except TemplateRefusal:
            return ""

    def _shows_late(self, role: str) -> bool:
        """Some templates refuse instructions in mid-conversation, and some drop them."""
        reply, late = {"role": "assistant", "content": "Gone."}, {"role": role, "content": "Reminded."}
        return "Reminded." in self._probe([_QUESTION, reply, late, _QUESTION], [])

    def _probe_call_form(self) -> CallForm | None:
        """The form in which the template writes a call, if it lists tools and the form can be read."""
        function = {"name": "example", "arguments": {"text": "a"}}
        parameters = {"type": "object", "properties": {"text": {"type": "string", "description": "Text."}}}
        tool = {"name": "example", "description": "Listed.", "parameters": parameters}
        messages: list[Message] = [
            _QUESTION,
            {"role": "assistant", "content": "", "tool_calls": [{"type": "function", "function": function}]},
            {"role": "tool", "name": "example", "content": "Done."},
        ]
        text = self._probe(messages, [{"type": "function", "function": tool}])
        forms = (Hermes(), QwenXml(self._tokenizer), Llama3())
        return next((form for form in forms if form.signature in text and "Listed." in text), None)


def _shows(turn: str, reply: Message) -> bool:
    """Whether a rendered turn still has all that the reply said, its reasoning included."""
    said = [reply.get("content") or ""]
    if "reasoning_content" in reply:
        said.append(f"{reply['reasoning_content']}</think>")
    return all(_squeezed(text) in _squeezed(turn) for text in said)


def _squeezed(text: str) -> str:
    return "".join(text.split())
