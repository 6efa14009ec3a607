"""Stored messages and calls, arranged for people to read."""

import json
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from statistics import fmean
from typing import Any, NamedTuple

from rollouts.chat.history import gist
from rollouts.images.recognising import is_reference
from rollouts.images.references import hashes_in
from rollouts.traces import traces
from rollouts.types import Call, Message
from webapp.fields import storable
from webapp.pages.display import as_text
from webapp.trajectories.models import Call as StoredCall
from webapp.trajectories.models import Rollout
from webapp.trajectories.stored_calls import calls_of

# A chat template may write the opening tag itself, and a reply may be cut off before the closing one.
THINKING = re.compile(r"\A(?:\s*<think>(.*?)(?:</think>|\Z)|(.*?)</think>)", re.DOTALL)


class Request(NamedTuple):
    """A call of a tool."""

    id: str
    name: str
    arguments: list[tuple[str, str]]
    """By name, so that code in one reads as code. Those that are no JSON object are one, without a name."""


class Turn(NamedTuple):
    role: str
    name: str
    answers: str
    """The id of the request that a tool's result belongs to."""
    thinking: str
    text: str
    requests: list[Request]
    note: str = ""
    call: Call | None = None
    """The one that sampled it, where that has a reward or an advantage of its own."""
    parts: Sequence[tuple[str, list[str]]] = ()
    """Only if it has images: in order, each text with the hashes of the images that follow it."""


class Trace(NamedTuple):
    calls: list[dict[str, Any]]
    turns: list[Turn]
    question: str
    is_trained: bool
    branches_after: int | None
    """The number of the last call that it shares with an earlier trace."""


def _content(content: Any) -> str:
    """A list of parts reads as its texts, with any other part but an image as JSON."""
    parts = [part for part in content if not is_reference(part)] if isinstance(content, list) else [content]
    return "\n".join(as_text(part.get("text", part) if isinstance(part, dict) else part) for part in parts)


def _parts(content: Any) -> list[tuple[str, list[str]]]:
    if not (isinstance(content, list) and any(map(is_reference, content))):
        return []
    parts: list[tuple[str, list[str]]] = [("", [])]
    for part in content:
        if is_reference(part):
            parts[-1][1].append(part["sha256"])
        else:
            parts.append((_content([part]), []))
    return parts


def turns_of(messages: list[Message]) -> list[Turn]:
    tools: dict[str, str] = {}
    turns = []
    for turn in map(_turn, messages):
        tools |= {request.id: request.name for request in turn.requests if request.id}
        turns.append(turn._replace(name=turn.name or tools.get(turn.answers, "")))
    return turns


def credited_turns(messages: list[Message], calls: list[Call]) -> list[Turn]:
    """A conversation's replies are matched, from its last backwards, with the trace that has most of them."""
    turns = turns_of(messages)
    replies = [place for place, each in enumerate(messages) if each.get("role") == "assistant"]

    def matches(chain: list[int]) -> list[tuple[int, Call]]:
        pairs = zip(reversed(replies), (calls[index] for index in reversed(chain)), strict=False)
        return [
            (at, call)
            for at, call in pairs
            if call.messages and gist(call.messages[-1]) == gist(messages[at])
        ]

    if any(map(_has_credit, calls)):
        for place, call in max(map(matches, reversed(traces(calls))), key=len):
            turns[place] = turns[place]._replace(call=call if _has_credit(call) else None)
    return turns


def _has_credit(call: Call) -> bool:
    return call.reward is not None or call.advantage is not None


def _turn(message: Message) -> Turn:
    role, text = as_text(message.get("role")), _content(message.get("content"))
    thinking = as_text(message.get("reasoning_content") or message.get("reasoning"))
    match = THINKING.match(text) if role == "assistant" and not thinking else None
    if match and (thinking := (match[1] or match[2] or "").strip()):
        text = text[match.end() :].lstrip("\n")
    calls = message.get("tool_calls") or []
    requests = [_request(call) for call in (calls if isinstance(calls, list) else [calls])]
    name, answers = as_text(message.get("name")), as_text(message.get("tool_call_id"))
    return Turn(role, name, answers, thinking, text, requests, parts=_parts(message.get("content")))


def _request(call: Any) -> Request:
    match call:
        case {"function": dict(function)} | dict(function):
            name, arguments = as_text(function.get("name")), _arguments(function.get("arguments"))
            return Request(as_text(call.get("id")), name, arguments)
    return Request("", "", _arguments(call))  # A dataset's own messages may hold anything here.


def _arguments(arguments: Any) -> list[tuple[str, str]]:
    with suppress(TypeError, ValueError, RecursionError):
        arguments = json.loads(arguments)  # OpenAI's form has them as text.
    named = arguments if isinstance(arguments, dict) else {"": arguments}
    return [(storable(name), as_text(value)) for name, value in named.items()]


def question_of(messages: list[Message]) -> str:
    return next((_content(each.get("content")) for each in messages[::-1] if each.get("role") == "user"), "")


def opening_question(calls: Sequence[Call | StoredCall], messages: list[Message]) -> str:
    """What the model was first asked. Later turns are an environment's answers, and side calls are not it."""
    first = min(calls, key=lambda call: not call.trained, default=None)
    return question_of(first.messages if first else []) or question_of(messages)


def opening_images(calls: Sequence[Call | StoredCall]) -> list[str]:
    """The hashes of those that came with `opening_question`."""
    first = min(calls, key=lambda call: not call.trained, default=None)
    return hashes_in(first.messages) if first else []


def shared_opening(conversations: list[list[Message]]) -> list[Message]:
    """The messages that all of them begin with, short of the last reply. An empty one has no say."""
    shared = []
    for first, *others in zip(*(messages[:-1] for messages in conversations if messages), strict=False):
        if any(other != first for other in others):
            break
        shared.append(first)
    return shared


def traces_of(rollout: Rollout) -> list[Trace]:
    """In the order in which they began. A call that branches share is marked where it comes again."""
    calls, seen = calls_of(rollout), set[int]()
    found = []
    for chain in sorted(traces(calls)):
        messages = [message for index in chain for message in calls[index].messages]
        turns, end = turns_of(messages), 0
        for index in filter(lambda index: calls[index].messages, chain):
            end += len(calls[index].messages)
            credited = calls[index] if _has_credit(calls[index]) else None
            turns[end - 1] = turns[end - 1]._replace(note=f"call {index + 1}", call=credited)
        summaries = [_summary(calls[index], index, repeated=index in seen) for index in chain]
        is_trained = any(calls[index].trained for index in chain if index not in seen)
        fork = max((index + 1 for index in chain if index in seen), default=None)
        found.append(Trace(summaries, turns, question_of(calls[chain[0]].messages), is_trained, fork))
        seen.update(chain)
    return found


def _summary(call: Call, index: int, *, repeated: bool) -> dict[str, Any]:
    return {
        "number": index + 1,
        "call": call,
        "versions": sorted(set(call.versions)),
        "mean_logprob": fmean(call.logprobs) if call.logprobs else None,
        "repeated": repeated,
    }


def tree_of(found: list[Trace]) -> list[dict[str, Any]]:
    """Each call once, after its parent. `depth` grows only where calls branch, so a long chain stays flat."""
    calls = {each["number"]: each for trace in found for each in trace.calls}
    children = Counter(each["call"].parent for each in calls.values())
    nodes: dict[int, dict[str, Any]] = {}
    for number, trace in enumerate(found, 1):
        for each in filter(lambda each: not each["repeated"], trace.calls):
            parent = each["call"].parent
            begins = parent is None or children[parent] > 1
            depth = 0 if parent is None else nodes[parent + 1]["depth"] + begins
            reply = turns_of(each["call"].messages[-1:])
            nodes[each["number"]] = {
                **each,
                "trace": number,
                "depth": depth,
                "begins": begins,
                "reply": reply,
            }
    return list(nodes.values())
