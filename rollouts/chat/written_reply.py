"""The ids with which a model would have said a given reply, by its own chat template."""

import os

from rollouts.chat.format import ChatFormat
from rollouts.chat.images import has_images
from rollouts.chat.reasoning import THINK
from rollouts.chat.template import ANSWER, FOLLOW_UP, RESULT, TemplateRefusal, squeezed
from rollouts.chat.tool_calls import Tools
from rollouts.types import Call, Message

_MARK = "Marked0x"


def reply_ids(chat: ChatFormat, asked: list[Message], reply: Message, tools: Tools) -> list[int]:
    """From the end of the prompt up to the end-of-turn token, and nothing after it."""
    if has_images(reply):
        raise TemplateRefusal("A reply holds an image, and the model can learn to write only text.")
    # Only what follows the last message is compared: a reply may change how a template writes those before it.
    marked = [*asked[:-1], {**asked[-1], "content": _MARK}]

    def following(*added: Message, prompts: bool = False) -> str:
        return chat.text([*marked, *added], tools, prompts=prompts).rpartition(_MARK)[2]

    opening = following(prompts=True)
    reply = _with_reasoning_apart(chat, reply)
    turn = following(reply)
    if turn.startswith(opening):
        text = turn[len(opening) :]
    else:  # The prompt opens the reasoning, or skips it, which a finished turn does not show.
        header = opening.partition((chat.reasoning or THINK).opening)[0]
        text = turn[len(os.path.commonprefix([header, following(ANSWER), turn])) :]  # noqa: RUF071
    text = _with_reasoning(chat, opening, text, reply)
    if end := chat.stop_text.search(text):
        text = text[: end.end()]
    else:  # The next speaker's token ends the turn, or none does.
        later = following(reply, RESULT if reply.get("tool_calls") else FOLLOW_UP, prompts=True)
        ends = chat.stop_text.findall(later)[len(chat.stop_text.findall(opening)) :]
        text += ends[0] if ends else chat.decode([min(chat.stop_ids)])
    before, whole = chat.encode(opening), chat.encode(opening + text)
    ids = whole[len(before) :] if whole[: len(before)] == before else chat.encode(text)
    _check_reads_back(chat, Call(before, ids, [], []), reply, tools)
    return ids


def _with_reasoning_apart(chat: ChatFormat, reply: Message) -> Message:
    if chat.reasoning and not reply.get("reasoning_content"):
        reasoning, answer = chat.reasoning.split(reply["content"], "")
        return reply if reasoning is None else {**reply, "content": answer, "reasoning_content": reasoning}
    return reply


def _with_reasoning(chat: ChatFormat, opening: str, text: str, reply: Message) -> str:
    """Some templates drop the reasoning of even the last turn, which their models do write."""
    form, reasoning = chat.reasoning or THINK, reply.get("reasoning_content") or ""
    if is_opened := form.begins("", opening):
        text = text.lstrip().removeprefix(form.opening).lstrip("\n") if form.begins(text, "") else text
    if form.closing in text or not (
        is_opened or (reasoning and chat.reasoning and form.closing not in opening)
    ):
        return text
    return f"{'' if is_opened else form.opening + chr(10)}{reasoning}\n{form.closing}\n\n{text}"


def _check_reads_back(chat: ChatFormat, call: Call, reply: Message, tools: Tools) -> None:
    """The model must not learn a turn that Coppice would itself read as another."""

    def answer(text: str) -> str:
        return squeezed(text).rpartition(THINK.closing)[2]

    parsed, names = (
        chat.parse(call, tools),
        [each["function"]["name"] for each in reply.get("tool_calls", ())],
    )
    if names and [each.name for each in parsed.tool_calls if not each.error] != names:
        raise TemplateRefusal(
            f"The model's chat template cannot write its call of {', '.join(names)} in one turn."
        )
    read = answer(parsed.message["content"])
    is_dropped_beside_a_call = names and not read
    if answer(reply["content"]) not in (read, answer(parsed.text)) and not is_dropped_beside_a_call:
        raise TemplateRefusal(
            "The model's chat template does not write its reply as it is. Does it hold an end-of-turn token?"
        )
