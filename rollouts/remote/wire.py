"""Between messages as chat templates take them and as the Chat Completions API does."""

import json
import re
import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import httpx

from rollouts.chat.json_values import read_json
from rollouts.errors import InfrastructureError
from rollouts.images.content import openai_messages, text_messages
from rollouts.images.references import references_in
from rollouts.redaction import shortened
from rollouts.types import FinishReason, Message, Reply, ToolCall

REASONING_KEYS = ("reasoning_content", "reasoning", "reasoning_details")
CHARACTERS_PER_TOKEN = 4
MAX_TOKENS = 2_000_000


@dataclass(frozen=True)
class Completion:
    reply: Reply
    as_sent: Message
    """What the server gets back as this turn. Some refuse tool calls without their reasoning or signatures."""
    stop_string: str | None
    prompt_tokens: int
    output_tokens: int


def read_completion(
    response: httpx.Response, tools: list[dict[str, Any]], stop: Sequence[str], *, keep_reasoning: bool
) -> Completion:
    """`stop` strings are applied here, since many servers refuse them or take only four."""
    try:
        answer = read_json(response.content)
        sent = (choice := answer["choices"][0])["message"]
        content, reasoning = (
            sent.get("content") or "",
            sent.get("reasoning_content") or sent.get("reasoning") or "",
        )
        if not (isinstance(content, str) and isinstance(reasoning, str)):
            raise TypeError
        is_whole = choice.get("finish_reason") not in ("length", "content_filter")
        sent_calls = [{**call, "id": call.get("id") or _new_id()} for call in sent.get("tool_calls") or ()]
        if stopped := re.search("|".join(map(re.escape, stop)) or "(?!)", content):
            content, sent_calls, is_whole = content[: stopped.start()], [], True
        calls = [_tool_call(call["function"], tools) for call in sent_calls if is_whole]
        usage = answer.get("usage") or {}
        prompt_tokens = int(usage.get("prompt_tokens") or 0)
        output_tokens = int(usage.get("completion_tokens") or len(content) // CHARACTERS_PER_TOKEN)
        if not keep_reasoning:  # So that a length penalty judges what is demonstrated.
            output_tokens -= int((usage.get("completion_tokens_details") or {}).get("reasoning_tokens") or 0)
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError):
        raise InfrastructureError(
            f"The model's answer is no chat completion: {shortened(response.text, 500)}"
        ) from None
    message: Message = {"role": "assistant", "content": content}
    as_sent, text = dict(message), content
    if reasoning and keep_reasoning:
        message["reasoning_content"], text = reasoning, f"<think>{reasoning}</think>{content}"
    if calls:
        message["tool_calls"] = [
            {"type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in calls
        ]
        as_sent |= {key: sent[key] for key in REASONING_KEYS if sent.get(key)} | {"tool_calls": sent_calls}
    finish_reason: FinishReason = "stop" if is_whole else "length"
    counts = (min(max(1, count), MAX_TOKENS) for count in (prompt_tokens, output_tokens))
    return Completion(
        Reply(text, message, calls, finish_reason), as_sent, stopped[0] if stopped else None, *counts
    )


def _tool_call(function: dict[str, Any], tools: list[dict[str, Any]]) -> ToolCall:
    """A call that cannot be made is nothing to demonstrate, so its rollout is played again."""
    name, arguments = function["name"], function.get("arguments") or {}
    if name not in [tool.get("function", tool).get("name") for tool in tools]:
        raise InfrastructureError(
            f"The model called a tool that it was not offered: {shortened(str(name), 100)}"
        )
    try:
        arguments = read_json(arguments) if isinstance(arguments, str) else arguments
    except ValueError:
        arguments = None
    if not isinstance(arguments, dict):
        raise InfrastructureError(f"The model's arguments for '{name}' are no JSON object.")
    return ToolCall(name, arguments)


def for_the_server(messages: Iterable[Message]) -> list[Message]:
    """With arguments as text, and each tool result paired with its call by an id."""
    ready: list[Message] = []
    unanswered: list[Message] = []
    for message in messages:
        plain = {"role": message["role"], "content": message.get("content") or ""}
        if message.get("tool_calls"):
            unanswered = [_call_for_the_server(call) for call in message["tool_calls"]]
            plain |= {key: message[key] for key in REASONING_KEYS if key in message}
            plain |= {"content": plain["content"] or None, "tool_calls": list(unanswered)}
        elif message["role"] == "tool" and unanswered:
            by_id = [call for call in unanswered if call["id"] == message.get("tool_call_id")]
            by_name = [call for call in unanswered if call["function"]["name"] == message.get("name")]
            unanswered.remove(answered := (by_id or by_name or unanswered)[0])
            plain["tool_call_id"] = answered["id"]
        elif message["role"] == "tool":  # The API takes none that answers no call.
            plain["role"] = "user"
        ready.append(plain)
    return openai_messages(_with_results_in_text(ready))


def _with_results_in_text(messages: list[Message]) -> list[Message]:
    """The API takes no image in a tool's result, so those of a turn's results follow as the user's."""
    ready: list[Message] = []
    for is_result, turns in groupby(messages, lambda each: each["role"] == "tool"):
        turn = list(turns)
        if is_result and (images := list(references_in(turn))):
            turn = [*text_messages(turn, image="[image, shown below]"), {"role": "user", "content": images}]
        ready += turn
    return ready


def _call_for_the_server(call: Message) -> Message:
    function = call.get("function", call)
    arguments = function.get("arguments") or {}
    text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return {
        **(call if "function" in call else {}),
        "id": call.get("id") or _new_id(),
        "type": "function",
        "function": {"name": function.get("name"), "arguments": text},
    }


def _new_id() -> str:
    """Nine letters or digits, which is all that Mistral's servers take."""
    return secrets.token_hex(5)[:9]
