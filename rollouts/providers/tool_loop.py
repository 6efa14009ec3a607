"""The turn loop of every provider in which the model calls tools."""

from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from rollouts.errors import ContextFull
from rollouts.images.content import Content
from rollouts.policy import Policy
from rollouts.providers.results import fitted
from rollouts.runtime.progress import awaiting
from rollouts.types import Message, Outcome, ToolCall


@dataclass(frozen=True)
class ToolResult:
    content: Content
    done: bool = False
    """The environment has ended the episode, so no further call may reach it."""


class TurnLimits(Protocol):
    @property
    def max_turns(self) -> int: ...

    @property
    def max_result_chars(self) -> int: ...


def in_openai_form(name: str, description: str | None, input_schema: dict[str, Any] | None) -> dict[str, Any]:
    parameters = input_schema or {"type": "object", "properties": {}}
    function = {"name": name, "description": description or "", "parameters": parameters}
    return {"type": "function", "function": function}


async def converse(
    policy: Policy,
    messages: Sequence[Message],
    tools: Sequence[dict[str, Any]],
    run_tool: Callable[[ToolCall], Awaitable[ToolResult]],
    limits: TurnLimits,
) -> Outcome:
    """Plays until a tool says `done`, a reply calls no tool, or turns or context run out.

    `tools` are in OpenAI's form. A malformed call never reaches `run_tool`: the model is told what is wrong.
    """
    messages = list(messages)
    for _ in range(limits.max_turns):
        try:
            reply = await policy.chat(messages, tools)
        except ContextFull:
            return Outcome(messages, "context_full")
        messages.append(reply.message)
        if not reply.tool_calls:
            return Outcome(messages, reply.finish_reason)
        for call in reply.tool_calls:
            content: Content
            if call.error:
                result, content = None, f"Error: {call.error}"
            else:
                with awaiting(f"the tool '{call.name[:80]}'"):
                    result = await run_tool(call)
                content = fitted(result.content, policy, limits.max_result_chars)
            messages.append({"role": "tool", "name": call.name, "content": content})
            if result and result.done:
                return Outcome(messages, "stop")
    return Outcome(messages, "max_turns")
