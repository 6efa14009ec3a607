"""Which of a rollout's calls train."""

from collections.abc import Sequence
from typing import Annotated, Any

from pydantic import Field

from rollouts.schema import Settings
from rollouts.types import Message, Reply


class CallFilter(Settings):
    """Masks an agent's side calls, such as naming a session, out of the loss. They are still stored."""

    skip_containing: list[Annotated[str, Field(min_length=1)]] = Field([], max_length=100)
    """Skip a call whose system message or last message contains one of these texts."""
    need_tools: bool = False
    """Skip a call that offered the model no tools."""
    need_tool_call: bool = False
    """Skip a call whose reply calls no tool."""

    def is_side_call(self, messages: Sequence[Message], tools: Sequence[dict[str, Any]]) -> bool:
        """A side call is never the rollout's answer. `need_tool_call` makes none: an answer calls no tool."""
        if self.need_tools and not tools:
            return True
        searched = [*(each for each in messages[:1] if each["role"] == "system"), *messages[-1:]]
        return any(text in (each.get("content") or "") for text in self.skip_containing for each in searched)

    def trains_on(self, reply: Reply) -> bool:
        return bool(reply.tool_calls) or not self.need_tool_call
