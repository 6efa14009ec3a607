"""A tokenizer's chat template, used so that sampled text is never tokenised again."""

import os
import re
from bisect import bisect_right
from collections.abc import Iterable, Mapping
from typing import Any

from rollouts.chat.call_forms import call_form
from rollouts.chat.call_ids import with_call_ids
from rollouts.chat.encoder import Encoder
from rollouts.chat.fallback import Fallbacks
from rollouts.chat.images import MARK, ImageFormat, Processor, blind, with_marks
from rollouts.chat.pieces import pieces_of
from rollouts.chat.reasoning import THINK, reasoning_form
from rollouts.chat.template import FOLLOW_UP, Template, squeezed
from rollouts.chat.tool_calls import Tools
from rollouts.chat.turn_ends import TurnEnds
from rollouts.image_tokens import plain_ids
from rollouts.types import Call, Message, Reply, ToolCall

_OPENING_TOKENS = 32
"""Of a prompt's end: enough to hold the tag with which a template opens the reasoning."""


class ChatFormat:
    def __init__(
        self,
        tokenizer: Any,
        stop_ids: Iterable[int] = (),
        template: str | None = None,
        template_kwargs: Mapping[str, Any] | None = None,
        tool_call_format: str = "auto",
        processor: Processor | None = None,
    ) -> None:
        """`template` takes the place of the tokenizer's. The tokens that end its turns are added to `stop_ids`."""
        self._tokenizer = tokenizer
        self.template = Template(tokenizer, template, template_kwargs or {})
        self._images = ImageFormat(processor, self.template) if processor else None
        self._form, spelling, after_call = call_form(
            self.template, tokenizer, generic=tool_call_format == "generic"
        )
        self.fallbacks = Fallbacks.of(self.template, spelling)
        self.reasoning = reasoning_form(self.template)
        declared = {*stop_ids, tokenizer.eos_token_id} - {None}
        self._ends = TurnEnds.of(self.template, tokenizer, declared, after_call)
        self.stop_ids = self._ends.ids | declared
        self._encoder = Encoder(tokenizer, self.stop_ids)
        stop_texts = (re.escape(text) for token in self.stop_ids if (text := self.decode([token])))
        self.stop_text = re.compile("|".join(stop_texts) or "(?!)")

    @property
    def sees_images(self) -> bool:
        return self._images is not None

    @property
    def images(self) -> ImageFormat:
        """Raises `TemplateRefusal` for a model that cannot be shown any."""
        if self._images is None:
            raise blind(self._tokenizer.name_or_path)
        return self._images

    def warnings(self) -> list[tuple[str, str]]:
        """What is probably not as the user meant it, each with what to do."""
        found = [
            (
                f"The chat template never reads `{name}`, so it has no effect.",
                "Correct its name in `chat_template_kwargs`, or remove it.",
            )
            for name in self.template.unread_kwargs()
        ]
        if not self._ends.ids:
            problem = (
                "The chat template ends a reply with no special token, so replies may run on past their turn."
            )
            found.append((problem, "Set a `chat_template` that writes `{{ eos_token }}` after each reply."))
        return found

    def render(self, messages: list[Message], tools: Tools) -> list[int]:
        return self.encode(self.text(messages, tools))

    def encode(self, text: str) -> list[int]:
        if MARK not in text:
            return self._encoder(text)
        return self.images.identified(text, self._encoder(self.images.expanded(text)))

    def ids_after(
        self, call: Call, reply_index: int, messages: list[Message], tools: Tools
    ) -> list[int] | None:
        """The template's ids for all that follows `call`, whose reply is `messages[reply_index]`.

        None if the template rewrites history, as those do that drop earlier reasoning.
        """
        asked, reply, later = messages[:reply_index], messages[reply_index], messages[reply_index + 1 :]
        if not (reply.get("tool_calls") or self._ends.kept_in_history):
            return None
        if reply.get("tool_calls") and self._form.moves_prose:
            reply = {**reply, "content": ""}
        rest = self._text_after(asked, [reply, *later], tools)
        # A reply may spell out a stop token in ordinary tokens, and that does not end its turn.
        spelled = len(self.stop_text.findall(self._reply_text(call)))
        ends = list(self.stop_text.finditer(rest))[spelled:]
        if not ends or not self._shows(turn := rest[: ends[0].start()], reply):
            return None
        following = self.encode(rest[len(turn) :])
        if self._ends.name_the_speaker:
            # The template's stop token must be the one that was sampled, and no other turn may come before it.
            if call.finish_reason == "stop" and call.output_ids[-1] != following[0]:
                return None
            is_unusual = later and later[0]["role"] not in ("user", "tool")
            if is_unusual and not self._text_after(asked, [reply, FOLLOW_UP], tools).startswith(turn):
                return None
        if call.finish_reason != "stop":
            return following
        # Encoded with the stop token, which may absorb the whitespace after it.
        return following[1:] if following[0] in self.stop_ids else self.encode(rest[ends[0].end() :])

    def prompt_after_stop_string(
        self, call: Call, reply_index: int, messages: list[Message], tools: Tools
    ) -> list[int] | None:
        """The whole prompt that follows a call which a stop string ended. Its last tokens may hold text that the
        agent never got, so this says what `messages` say, in the sampled ids for as long as those agree.
        """
        rest, ids = self._text_after(messages[:reply_index], messages[reply_index:], tools), call.output_ids
        agreed = len(os.path.commonprefix([self.decode(ids), rest]))  # noqa: RUF071
        count = bisect_right(range(1, len(ids) + 1), agreed, key=lambda end: len(self.decode(ids[:end])))
        while not rest.startswith(kept := self.decode(ids[:count])):  # It ends within a character.
            count -= 1
        added, last = ids[:count] + self.encode(rest[len(kept) :]), call.prompt_ids[-1:]
        rest = self.images.expanded(rest) if MARK in rest else rest
        # Some tokenizers put a space before whatever they encode.
        is_faithful = rest and self.decode(last + added) == self.decode(last) + rest
        return call.prompt_ids + added if is_faithful else None

    def parse(self, call: Call, tools: Tools, *, unsaid: int = 0) -> Reply:
        """`unsaid` characters at the end, which begin with a stop string, are no part of the reply."""
        text, prompt_end = self._reply_text(call), self.decode(call.prompt_ids[-_OPENING_TOKENS:])
        text = text[: len(text) - unsaid]
        reasoning, answer = self.reasoning.split(text, prompt_end) if self.reasoning else (None, text)
        kept_reasoning = reasoning is None and THINK.begins(text, prompt_end)
        content, tool_calls = (
            self._form.split(answer, tools, begins_with_reasoning=kept_reasoning) if tools else (answer, [])
        )
        message: Message = {"role": "assistant", "content": content}
        if reasoning is not None:
            message["reasoning_content"] = reasoning
        if tool_calls and not any(each.error for each in tool_calls):
            message["tool_calls"] = list(map(self._in_message, tool_calls))
        return Reply(text, message, tool_calls, call.finish_reason)

    def answer_so_far(self, prompt_ids: list[int], output_ids: list[int]) -> str:
        """What an unfinished reply has said outside its reasoning."""
        text = self.decode(output_ids)
        if not self.reasoning:
            return text
        if self.reasoning.opening.startswith(text.lstrip()):  # It may be about to reason.
            return ""
        return self.reasoning.split(text, self.decode(prompt_ids[-_OPENING_TOKENS:]))[1]

    def reply_ids(self, call: Call) -> list[int]:
        """Its output, less the token that ended the turn if one did."""
        ids = call.output_ids
        return ids[:-1] if call.finish_reason == "stop" and self.stop_ids.intersection(ids[-1:]) else ids

    def opens_kept_reasoning(self, call: Call) -> bool:
        """Whether the prompt ends in a think tag, though the reply's message will not show that."""
        return not self.reasoning and THINK.begins("", self.decode(call.prompt_ids[-_OPENING_TOKENS:]))

    def decode(self, ids: list[int]) -> str:
        ids = plain_ids(ids) if min(ids, default=0) < 0 else ids
        text: str = self._tokenizer.decode(ids, skip_special_tokens=False, clean_up_tokenization_spaces=False)
        return text

    def pieces(self) -> list[bytes]:
        return pieces_of(self._tokenizer)

    def _in_message(self, call: ToolCall) -> Message:
        sampled_id = {"id": call.id} if call.id and self._form.needs_ids else {}
        return {
            **sampled_id,
            "type": "function",
            "function": {"name": call.name, "arguments": call.arguments},
        }

    def _reply_text(self, call: Call) -> str:
        return self.decode(self.reply_ids(call))

    def text(self, messages: list[Message], tools: Tools, *, prompts: bool = True) -> str:
        """An image is a mark in it, which `encode` expands."""
        paired = with_call_ids(messages) if self._form.needs_ids else messages
        if marked := with_marks(paired):
            return self.images.apply(*self.fallbacks.apply(marked, tools), prompts=prompts)
        return self.template.apply(*self.fallbacks.apply(paired, tools), prompts=prompts)

    def _text_after(self, asked: list[Message], added: list[Message], tools: Tools) -> str:
        """What `added` adds to the prompt for `asked`. Nothing if it changes that prompt."""
        # Both are rendered now, so a date in them is the same unless it changes between the two.
        for _ in range(2 if "strftime_now" in self.template.source else 1):
            before, whole = self.text(asked, tools), self.text([*asked, *added], tools)
            if whole.startswith(before):
                return whole[len(before) :]
        return ""

    def _shows(self, turn: str, reply: Message) -> bool:
        """Whether a rendered turn still has all that the reply said, its reasoning included."""
        said = [reply.get("content") or ""]
        if self.reasoning and "reasoning_content" in reply:
            said.append(f"{reply['reasoning_content']}{self.reasoning.closing}")
        return all(squeezed(text) in squeezed(turn) for text in said)
