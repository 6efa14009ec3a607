"""The forms in which model families write their reasoning, and which of them a template uses."""

import re
from dataclasses import dataclass

from rollouts.chat.template import ANSWER, CALL, FOLLOW_UP, QUESTION, RESULT, TOOLS, Template


@dataclass(frozen=True)
class Tagged:
    opening: str
    closing: str

    def begins(self, text: str, prompt_end: str) -> bool:
        return prompt_end.rstrip().endswith(self.opening) or text.lstrip().startswith(self.opening)

    def split(self, text: str, prompt_end: str) -> tuple[str | None, str]:
        """A reply's reasoning, if it has any, and the rest."""
        if not self.begins(text, prompt_end):
            return None, text
        reasoning, _, answer = text.partition(self.closing)
        return reasoning.strip().removeprefix(self.opening).strip(), answer.lstrip("\n")


class Channels(Tagged):
    """gpt-oss's Harmony: a reply is a series of messages, each with a header that names its channel."""

    _RECIPIENT = re.compile(r"\bto=(?:functions\.)?([^\s<]+)")

    def split(self, text: str, prompt_end: str) -> tuple[str | None, str]:
        """A call is left at the end of the rest, as `to=NAME<|message|>ARGUMENTS`."""
        thoughts: list[str] = []
        said, call = [], ""
        first, *others = text.split("<|end|><|start|>assistant")
        for position, part in enumerate([first, *others]):
            header, opened, body = part.removesuffix("<|end|>").partition("<|message|>")
            if not opened and not header.lstrip().startswith(("<|channel|>", "to=")):
                said.append(header)
            elif position == len(others) and (recipient := self._RECIPIENT.search(header)):
                call = f"to={recipient[1]}<|message|>{body}"
            else:
                (thoughts if "<|channel|>analysis" in header else said).append(body)
        if call and thoughts:  # The template refuses a call that has both.
            thoughts, said = thoughts + said, []
        reasoning = _without_channels("\n\n".join(thoughts)).strip() if thoughts else None
        # In JSON the escape is the same text, and the template does not take it for a header.
        escaped = call.replace("<|channel|>", "\\u003c|channel|>")
        return reasoning, "\n\n".join(filter(None, [*map(_without_channels, said), escaped]))


def _without_channels(text: str) -> str:
    """The template refuses a message with a header in it."""
    return text.replace("<|channel|>", " ")


THINK = Tagged("<think>", "</think>")
_FORMS = (
    THINK,
    Tagged("[THINK]", "[/THINK]"),
    Tagged("<|channel>thought", "<channel|>"),
    Channels("<|channel|>analysis<|message|>", "<|end|>"),
)


def reasoning_form(template: Template) -> Tagged | None:
    """None where the template keeps reasoning only as part of the content, so that setting it apart would lose it."""
    pondered = {"reasoning_content": "Pondered."}
    written = template.probe(QUESTION, ANSWER | pondered)
    written += template.probe(QUESTION, CALL | pondered, RESULT, tools=TOOLS)
    for form in _FORMS:
        if f"Pondered.{form.closing}" in written:
            return form
    for form in _FORMS:
        inline = {**ANSWER, "content": f"{form.opening}Pondered.{form.closing}Gone."}
        history = template.probe(QUESTION, inline, FOLLOW_UP)
        if "Gone." in history and "Pondered." not in history:
            return form
    return None
