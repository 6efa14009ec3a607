"""Says in plain turns what a template has no form for. `portable.py` says the same in Jinja."""

from dataclasses import dataclass
from typing import Self

from rollouts.chat.spelling import Spelling
from rollouts.chat.template import ANSWER, FOLLOW_UP, QUESTION, RESULT, Template
from rollouts.chat.tool_calls import Tools
from rollouts.types import Message


@dataclass(frozen=True)
class Fallbacks:
    """Each is for what the template would refuse or drop."""

    spelling: Spelling | None
    """For tools and their calls."""
    first_roles: tuple[str, ...]
    """These become user text in the first message,"""
    late_roles: tuple[str, ...]
    """and these after it."""
    recasts_stray_results: bool
    """So does a tool's result that follows no call, such as the answer to a malformed one."""
    joins_users: bool
    fills_empty_replies: bool

    @classmethod
    def of(cls, template: Template, spelling: Spelling | None) -> Self:
        def loses(role: str, *before: Message) -> bool:
            return "Reminded." not in template.probe(
                *before, {"role": role, "content": "Reminded."}, QUESTION
            )

        if "Go." not in template.probe(QUESTION):  # User text would be no better off.
            return cls(spelling, (), (), False, False, False)
        return cls(
            spelling,
            first_roles=("system", "developer") if loses("system") else (),
            late_roles=tuple(role for role in ("system", "developer") if loses(role, QUESTION, ANSWER)),
            recasts_stray_results="Done." not in template.probe(QUESTION, ANSWER, RESULT),
            joins_users=not template.probe(QUESTION, FOLLOW_UP),
            fills_empty_replies=not template.probe(QUESTION, {**ANSWER, "content": ""}, FOLLOW_UP),
        )

    def apply(self, messages: list[Message], tools: Tools) -> tuple[list[Message], Tools]:
        if self.spelling and (
            tools or any(each["role"] == "tool" or "tool_calls" in each for each in messages)
        ):
            messages, tools = self.spelling.spell_out(messages, tools)
        plain: list[Message] = []
        follows_recast = follows_call = False
        for message in messages:
            role = message["role"]
            if role == "tool":
                recast = self.recasts_stray_results and not follows_call
            else:
                recast = role in (self.late_roles if plain else self.first_roles)
                follows_call = bool(message.get("tool_calls"))
            if recast:
                message = {"role": "user", "content": message.get("content") or ""}
            elif (
                self.fills_empty_replies
                and role == "assistant"
                and not (follows_call or message.get("content"))
            ):
                message = {**message, "content": " "}
            # What was recast joins a user's turn, as roles may have to alternate.
            joins = self.joins_users or recast or follows_recast
            if joins and plain and _is_user_text(plain[-1]) and _is_user_text(message):
                plain[-1] = {"role": "user", "content": f"{plain[-1]['content']}\n\n{message['content']}"}
            else:
                plain.append(message)
            follows_recast = recast
        return plain, tools


def _is_user_text(message: Message) -> bool:
    return message["role"] == "user" and isinstance(message.get("content"), str)
