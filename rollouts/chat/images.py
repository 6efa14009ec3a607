"""Images in a chat template's text.

From the messages to the ids an image is a mark in a string, so all that rearranges text takes it along. A mark holds a
secret, so no text can pass for one, and the model's own image token is ordinary text wherever somebody wrote it.
"""

import asyncio
import re
import secrets
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, Protocol

from rollouts.chat.template import CALL, QUESTION, Template, TemplateRefusal
from rollouts.chat.tool_calls import Tools
from rollouts.image_tokens import image_ids
from rollouts.images.image import Image
from rollouts.images.recognising import is_reference
from rollouts.images.references import replaced
from rollouts.types import Message

REMEMBERED_IMAGES = 16_384
MARK = f"Image{secrets.token_hex(12)}"
_MARKS = re.compile(rf"{MARK}([0-9a-f]{{64}})")
_ESCAPED = f"Token{secrets.token_hex(12)}"
# Resizing an image would stall every other rollout, and a processor's tokenizer takes one thread at a time.
_thread = ThreadPoolExecutor(1, thread_name_prefix="images")


class Expansion(NamedTuple):
    """What a processor writes for one image."""

    text: str
    placeholders: int


class Processor(Protocol):
    @property
    def token(self) -> str:
        """What a template writes for an image, and the processor expands."""

    @property
    def inline(self) -> str:
        """`token`, with what the model's own template puts around it."""

    @property
    def placeholder(self) -> tuple[str, int]:
        """The token that stands for one row of an image's features, and its id."""

    def expand(self, image: Image) -> Expansion: ...


def with_marks(messages: list[Message]) -> list[Message] | None:
    """With a string in place of each content that has images. None if there is no such content."""

    def marked(content: list[Any]) -> str:
        return "".join(MARK + part["sha256"] if is_reference(part) else part["text"] for part in content)

    if not any(map(has_images, messages)):
        return None
    return [each | {"content": marked(each["content"])} if has_images(each) else each for each in messages]


def has_images(message: Message) -> bool:
    return isinstance(content := message.get("content"), list) and any(map(is_reference, content))


def blind(model: str) -> TemplateRefusal:
    return TemplateRefusal(
        f"Model '{model}' cannot be shown images. Choose a vision-language model of the family Idefics3 (SmolVLM), "
        "Qwen2-VL, Qwen2.5-VL, Qwen3-VL, Qwen3.5 or Gemma 3."
    )


class ImageFormat:
    def __init__(self, processor: Processor, template: Template) -> None:
        self.processor, self._template = processor, template
        self._expansions: OrderedDict[str, Expansion] = OrderedDict()
        self._takes_parts: dict[str, bool] = {}

    async def prepare(self, image: Image) -> int:
        """Call it before a prompt with the image is encoded. Returns how many placeholders the image has."""
        if not (expansion := self._expansions.get(image.sha256)):
            expansion = await asyncio.get_running_loop().run_in_executor(_thread, self._expansion, image)
        self._expansions[image.sha256] = expansion
        self._expansions.move_to_end(image.sha256)
        if len(self._expansions) > REMEMBERED_IMAGES:
            self._expansions.popitem(last=False)
        return expansion.placeholders

    def _expansion(self, image: Image) -> Expansion:
        """A group's rollouts all ask at once."""
        if not (expansion := self._expansions.get(image.sha256)):
            expansion = self._expansions[image.sha256] = self.processor.expand(image)
        return expansion

    def apply(self, messages: list[Message], tools: Tools, *, prompts: bool) -> str:
        """The template's text for messages with marks. Each stands where the template puts its image."""
        token = self.processor.token
        messages, tools = replaced(
            [messages, tools],
            lambda text: text.replace(token, _ESCAPED),
            lambda each: isinstance(each, str) and token in each,
        )
        hashes = [sha256 for each in messages for sha256 in _MARKS.findall(str(each.get("content")))]
        first, *others = self._template.apply(
            list(map(self._unmarked, messages)), tools, prompts=prompts
        ).split(token)
        if len(others) != len(hashes):
            raise TemplateRefusal(
                f"The model's chat template writes {len(others)} images for a conversation that has {len(hashes)}."
            )
        text = first + "".join(MARK + sha256 + rest for sha256, rest in zip(hashes, others, strict=True))
        return text.replace(_ESCAPED, token)

    def expanded(self, text: str) -> str:
        return _MARKS.sub(lambda mark: self._expansions[mark[1]].text, text)

    def identified(self, text: str, ids: list[int]) -> list[int]:
        """`ids` are of the expanded `text`. The placeholders that came from a mark get their image's ids."""
        name, placeholder = self.processor.placeholder
        meant: list[int] = []
        for place, piece in enumerate(_MARKS.split(text)):
            if place % 2:
                meant += image_ids(piece, placeholder, self._expansions[piece].placeholders)
            else:
                meant += [placeholder] * piece.count(name)
        if ids.count(placeholder) != len(meant):
            raise TemplateRefusal(f"The model's tokenizer does not keep {name} as one token.")
        in_order = iter(meant)
        return [next(in_order) if each == placeholder else each for each in ids]

    def _unmarked(self, message: Message) -> Message:
        if not isinstance(content := message.get("content"), str) or MARK not in content:
            return message
        if not self.shows_parts(message["role"]):
            return message | {"content": _MARKS.sub(lambda _: self.processor.inline, content)}
        pieces = [(place % 2, piece) for place, piece in enumerate(_MARKS.split(content)) if piece]
        parts = [{"type": "image"} if is_mark else {"type": "text", "text": text} for is_mark, text in pieces]
        return message | {"content": parts}

    def shows_parts(self, role: str) -> bool:
        """Some templates take only text from a tool, and some from anybody."""
        if role not in self._takes_parts:
            message = {"role": role, "content": [{"type": "image"}, {"type": "text", "text": "Seen."}]}
            around = {"user": [message], "assistant": [QUESTION, message], "tool": [QUESTION, CALL, message]}
            text = self._template.probe(*around.get(role, [message, QUESTION]))
            self._takes_parts[role] = text.count(self.processor.token) == 1 and "Seen." in text
        return self._takes_parts[role]
