"""Checks that the model is shown what a conversation says: each message, once, in a template applied once."""

import os
import re
from weakref import WeakKeyDictionary

from rollouts.chat.format import ChatFormat
from rollouts.chat.images import has_images
from rollouts.chat.template import ANSWER, FOLLOW_UP, QUESTION, TemplateRefusal, squeezed
from rollouts.chat.tool_calls import Tools
from rollouts.types import Message

_SPECIAL_TOKEN = re.compile(r"<[|\uff5c]|<\w+_\w+>|\[/[A-Z]+\]")
"""A turn marker of plain words, such as `Assistant:`, could be part of any text."""
_tried: WeakKeyDictionary[ChatFormat, set[str]] = WeakKeyDictionary()


def check_shown(chat: ChatFormat, messages: list[Message], tools: Tools, start: int = 0) -> None:
    """Marks stand in for the texts, which templates trim and escape. Prose beside a tool call may rightly go."""
    marks = {
        place: f"Mark{place}x"
        for place, each in enumerate(messages)
        if place >= start and each.get("content") and not each.get("tool_calls")
    }
    marked = [
        {**each, "content": marks[place]} if place in marks else each for place, each in enumerate(messages)
    ]
    if any(map(has_images, messages)):
        chat.text(messages, tools)  # It refuses to drop an image.
        marked = [{**each, "content": "Seen."} if has_images(each) else each for each in marked]
    prompt = chat.decode(chat.render(marked, tools))
    for place, mark in marks.items():
        if (count := prompt.count(mark)) != 1:
            fault = "drops" if count == 0 else "repeats"
            raise TemplateRefusal(
                f"The model's chat template {fault} message {place + 1}, whose role is '{messages[place]['role']}'."
            )


def check_turn_shown(chat: ChatFormat, messages: list[Message], tools: Tools) -> None:
    """Of the messages since the last reply. Their roles decide what a template drops, so each order is tried once."""
    roles = [each.get("role") for each in messages]
    start = len(roles) - roles[::-1].index("assistant") if "assistant" in roles else 0
    after_call = bool(start and messages[start - 1].get("tool_calls"))
    shape = str((roles[start:], start > 0, after_call, bool(tools)))
    if shape not in (tried := _tried.setdefault(chat, set())):
        check_shown(chat, messages, tools, start)
        tried.add(shape)


def reply_marker(chat: ChatFormat) -> str | None:
    """What the template writes between a user's text and the reply, less whitespace."""
    tails = [
        chat.template.probe(QUESTION, *rest).partition(QUESTION["content"])[2]
        for rest in ((), (ANSWER, FOLLOW_UP))
    ]
    marker = os.path.commonprefix(tails)  # noqa: RUF071
    return marker if _SPECIAL_TOKEN.search(marker) else None


def question_end(chat: ChatFormat) -> str | None:
    """What the template writes after a user's text when it is not asked to prompt for a reply."""
    end = chat.template.probe(QUESTION, prompts=False).partition(QUESTION["content"])[2]
    return end if _SPECIAL_TOKEN.search(end) else None


def may_be_templated(message: Message) -> bool:
    return bool(_SPECIAL_TOKEN.search(str(message.get("content") or "")))


def check_not_templated(marker: str | None, end: str | None, messages: list[Message]) -> None:
    for place, message in enumerate(messages, 1):
        text = squeezed(str(message.get("content") or ""))
        is_wrapped = end and text.endswith(end) and text.startswith(("<", "[")) and text != end
        if (marker and marker in text) or is_wrapped:
            raise TemplateRefusal(
                f"Message {place} already holds the model's chat template ({end if is_wrapped else marker}), which "
                "would be applied twice. Give the plain text, or a list of messages."
            )
