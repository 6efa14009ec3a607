"""The preflight's tool round trip: what the template writes as a call must be read back as that call."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from rollouts.chat.call_forms import HERMES
from rollouts.chat.format import ChatFormat
from rollouts.chat.history import Exchange
from rollouts.chat.reasoning import THINK
from rollouts.chat.template import TemplateRefusal
from rollouts.chat.tool_calls import Tools
from rollouts.engines.base import Request, Sampling
from rollouts.policy import Policy, Sampler, exchanges_of
from rollouts.types import Call, Message, ToolCall
from trainer.preflight.report import Check, Problem, counted, excerpt, failure, judged

QUESTION: Message = {"role": "user", "content": "Use a tool."}
EXAMPLES = {"integer": 2, "number": 1.5, "boolean": True, "array": [], "object": {}, "null": None}
OTHER_MODEL = "Choose a model, or set a `chat_template`, that writes tool calls in a form that Coppice reads."
MALFORMED_SHARE = 0.25


@dataclass(frozen=True)
class _Reciter:
    """An engine that always samples the same ids."""

    output_ids: list[int]
    context_length: int = 2**31

    async def generate(self, request: Request) -> Call:
        count = len(self.output_ids)
        return Call(request.prompt_ids, self.output_ids, [0.0] * count, [0] * count)


async def check_tools(chat: ChatFormat, episodes: Sequence[list[Exchange]]) -> Check:
    offering = [exchange for episode in episodes for exchange in episode if exchange.tools]
    if not offering:
        return Check("tools", "skipped", "No tool was offered to the model in any rollout.")
    try:
        written, findings = await round_trip(chat, offering[0].tools)
    except TemplateRefusal as refusal:
        written, findings = "", [failure(str(refusal), OTHER_MODEL)]
    summary = (
        "A call as this template writes it does not make a clean round trip."
        if findings
        else "A call as this template writes it is read back, and the next turn continues from the sampled ids."
    )
    calls = [call for exchange in offering for call in exchange.reply.tool_calls]
    errors = [call.error for call in calls if call.error]
    is_native = chat.fallbacks.spelling is not HERMES
    if not is_native:
        summary += (
            " The template has no form for tools that Coppice reads, so they are spelled out in the prompt."
        )
    if not calls:
        findings.append(
            Problem(
                "warning",
                f"The model called no tool in {counted(len(offering), 'turn')}, so no call can be rewarded.",
                "Show a worked call in the prompt, raise `sampling.max_tokens`, or choose a model trained on tools.",
            )
        )
    elif len(errors) > MALFORMED_SHARE * len(calls):
        findings.append(
            Problem(
                "warning",
                f"{len(errors)} of the model's {counted(len(calls), 'call')} could not be read: {errors[0]}",
                "Raise `sampling.max_tokens` if they are cut off, or show a worked call in the prompt.",
            )
        )
    return judged(
        "tools",
        summary,
        findings,
        call=excerpt(written),
        native=is_native,
        calls=len(calls),
        malformed=len(errors),
    )


async def round_trip(chat: ChatFormat, tools: Tools) -> tuple[str, list[Problem]]:
    """Has a real `Policy` sample a call to the first tool, and go on. Gives that call's text and what went wrong."""
    function = tools[0].get("function", tools[0])
    properties = (function.get("parameters") or {}).get("properties") or {}
    wanted = ToolCall(function.get("name", ""), {key: _example(each) for key, each in properties.items()})
    result: Message = {"role": "tool", "name": wanted.name, "content": "It is done."}
    output_ids = _as_sampled(chat, tools, wanted, result)
    written = chat.decode(output_ids)
    if not output_ids or output_ids[-1] not in chat.stop_ids:
        problem = "The template ends a tool call with no token at which sampling stops."
        return written, [
            Problem("failed", problem, "Set a `chat_template` that ends each reply with a special token.")
        ]
    policy = Policy(Sampler(_Reciter(output_ids), chat, Sampling()), seed=0)
    reply = await policy.chat([QUESTION], tools)
    if reply.tool_calls != [wanted]:
        read = "; ".join(each.error or f"{each.name}({each.arguments})" for each in reply.tool_calls)
        problem = f"The call {wanted.name}({wanted.arguments}) was read back as: {read or 'plain text'}"
        return written, [failure(problem, OTHER_MODEL)]
    await policy.chat([QUESTION, reply.message, result], tools)
    first, second = (exchange.call for exchange in exchanges_of(policy))
    if result["content"] not in chat.decode(second.prompt_ids):
        return written, [Problem("failed", "The template leaves out a tool's result.", OTHER_MODEL)]
    if second.prompt_ids[: len(first.ids)] != first.ids:
        problem = "The template rewrites earlier turns, so each turn is a trace of its own."
        advice = "Training stays correct but computes more. A template that keeps its history avoids that."
        return written, [Problem("warning", problem, advice)]
    return written, []


def _as_sampled(chat: ChatFormat, tools: Tools, call: ToolCall, result: Message) -> list[int]:
    """The ids that the template has for the call's turn, up to the token that ends it."""
    turn: Message = {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"type": "function", "function": {"name": call.name, "arguments": call.arguments}}],
    }
    prompt = chat.render([QUESTION], tools)
    tags, asked = chat.reasoning or THINK, chat.decode(prompt)
    opens_reasoning = tags.begins("", asked)
    if opens_reasoning:  # The reply must close what the template has opened.
        turn["reasoning_content"] = "A tool will help."
    whole = chat.render([QUESTION, turn, result], tools)
    shared = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], zip(prompt, whole, strict=False)))
    rest = whole[shared:]
    if opens_reasoning and tags.closing not in chat.decode(
        rest
    ):  # It drops even the latest turn's reasoning.
        rest = chat.encode(tags.closing + chat.decode(whole)[asked.rindex(tags.opening) :])
    return rest[: next((at + 1 for at, token in enumerate(rest) if token in chat.stop_ids), len(rest))]


def _example(schema: Any) -> Any:
    match schema:
        case {"enum": [first, *_]} | {"const": first}:
            return first
        case {"anyOf": [first, *_]} | {"oneOf": [first, *_]}:
            return _example(first)
        case {"type": str(kind)} | {"type": [str(kind), *_]}:
            return EXAMPLES.get(kind, "some text")
    return "some text"
