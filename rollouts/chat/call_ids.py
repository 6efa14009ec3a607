"""Ids that pair tool calls with their results, for templates that need them."""

import re

from rollouts.types import Message

_MISTRALS = re.compile(r"[A-Za-z0-9]{9}")


def with_call_ids(messages: list[Message]) -> list[Message]:
    """Mistral's templates take only nine letters or digits. A made-up id depends on nothing that comes later."""
    paired: list[Message] = []
    unanswered: list[tuple[str | None, str]] = []
    count = 0
    for message in messages:
        if calls := message.get("tool_calls"):
            unanswered = []
            for call in calls:
                count, given = count + 1, call.get("id")
                unanswered.append((given, given if _MISTRALS.fullmatch(str(given)) else f"call{count:05}"))
            with_ids = [{**call, "id": id_} for call, (_, id_) in zip(calls, unanswered, strict=True)]
            message = {**message, "tool_calls": with_ids}
        elif message["role"] == "tool" and unanswered:
            named = (at for at, (given, _) in enumerate(unanswered) if given == message.get("tool_call_id"))
            at = next(named, 0) if message.get("tool_call_id") else 0
            message = {**message, "tool_call_id": unanswered.pop(at)[1]}
        paired.append(message)
    return paired
