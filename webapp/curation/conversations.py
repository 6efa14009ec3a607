"""A rollout's calls as the rows that `loss: sft` reads, and a dataset of such rows."""

import json
from collections.abc import Iterable, Iterator, Sequence

from rollouts.errors import TooLarge
from rollouts.traces import traces
from rollouts.types import Call, Message, Row
from webapp.tables import MAX_BYTES


def rows_of(task: Row, calls: Sequence[Call]) -> Iterator[Row]:
    """One for each trace with a reply to learn. A reply that several traces hold has weight in only one."""
    # A reply that was cut off would teach the model to stop in the middle.
    unwritten = {index for index, call in enumerate(calls) if call.trained and call.finish_reason == "stop"}
    unwritten -= {call.parent for call in calls if _answers_a_malformed_call(call, calls)}
    for chain in sorted(traces(calls)):
        messages: list[Message] = []
        tools, row = None, None
        for index in filter(lambda index: calls[index].messages, chain):
            *asked, reply = calls[index].messages
            messages += map(_unweighted, asked)
            messages.append(reply if index in unwritten else _unweighted(reply))
            tools = tools if calls[index].tools is None else calls[index].tools
            if index in unwritten:
                row = {**task, "messages": list(messages), **({} if tools is None else {"tools": tools})}
        unwritten -= set(chain)
        if row:
            yield row


def _answers_a_malformed_call(call: Call, calls: Sequence[Call]) -> bool:
    """A tool's result follows a reply without calls only to say what was wrong with them."""
    if call.parent is None or not (call.messages and (before := calls[call.parent].messages)):
        return False
    return call.messages[0].get("role") == "tool" and not before[-1].get("tool_calls")


def _unweighted(message: Message) -> Message:
    return {**message, "weight": 0} if message.get("role") == "assistant" else message


def within_limit(rows: Iterable[Row], field: str) -> list[Row]:
    """As much as an upload may hold."""
    kept: list[Row] = []
    size = 0
    for row in rows:
        size += len(json.dumps(row, ensure_ascii=False))
        if size > MAX_BYTES:
            problem = f"The first {len(kept):,} conversations fill a dataset's {MAX_BYTES // 2**20} MiB."
            raise TooLarge({field: problem})
        kept.append(row)
    return kept


def columns_of(rows: Iterable[Row]) -> list[str]:
    return list(dict.fromkeys(column for row in rows for column in row))
