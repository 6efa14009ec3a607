"""OpenAI's Responses. What it stores lives in the rollout's access, and dies with it."""

import json
import time
from collections.abc import Iterator

from rollouts.gateway.dialect import Dialect, called_functions, event, new_id
from rollouts.gateway.fields import Fields, Json
from rollouts.gateway.refusals import Overflow, Refusal
from rollouts.gateway.responses_input import read_items, read_tools
from rollouts.gateway.toolbox import Origin, Toolbox, custom_input
from rollouts.policy import Exchange
from rollouts.types import Message


class Responses(Dialect):
    _items: list[Json]
    """Without the instructions, which a later response does not inherit."""

    def read_tools(self) -> None:
        read_tools(self.body.objects("tools"), self.toolbox)

    def read_messages(self) -> list[Message]:
        body = self.body
        body.refuse("background", "conversation", "prompt")
        previous = body.get("previous_response_id", str, "")
        if previous and previous not in self.access.responses:
            raise body.bad("previous_response_id", "This rollout has no such response.")
        if isinstance(text := body.raw.get("input"), str):
            added = [Fields({"role": "user", "content": text})]
        else:
            added = [self._resolved(item) for item in body.objects("input")]
        items = [*map(Fields, self.access.responses.get(previous, [])), *added]
        self._items = [item.raw for item in items]
        if not (conversation := read_items(items, self.toolbox)):
            raise body.bad("input", "At least one message is required.")
        instructions = body.get("instructions", str, "")
        return ([{"role": "system", "content": instructions}] if instructions else []) + conversation

    def answer(self, exchange: Exchange) -> Json:
        call, request, id_ = exchange.call, self.body.raw, new_id("resp_")
        cut = call.finish_reason == "length" and not called_functions(exchange)
        status = "incomplete" if cut else "completed"
        output = list(_output_items(exchange, status, self.toolbox))
        self.access.responses[id_] = self._items + output
        self.access.response_items.update((item["id"], item) for item in output)
        return {
            "id": id_,
            "object": "response",
            "created_at": int(time.time()),
            "model": self.model,
            "status": status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if cut else None,
            "output": output,
            **{key: request.get(key) for key in ("instructions", "metadata", "previous_response_id")},
            "tools": request.get("tools") or [],
            "tool_choice": request.get("tool_choice") or "auto",
            "parallel_tool_calls": True,
            "usage": {
                "input_tokens": len(call.prompt_ids),
                "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
                "output_tokens": len(call.output_ids),
                "output_tokens_details": {"reasoning_tokens": 0},
                "total_tokens": len(call.prompt_ids) + len(call.output_ids),
            },
        }

    def events(self, answer: Json) -> Iterator[str]:
        begun: Json = {
            **answer,
            "status": "in_progress",
            "incomplete_details": None,
            "output": [],
            "usage": None,
        }
        steps: list[tuple[str, Json]] = [
            ("created", {"response": begun}),
            ("in_progress", {"response": begun}),
        ]
        for index, item in enumerate(answer["output"]):
            steps += [(name, {"output_index": index, **data}) for name, data in _item_steps(item)]
        steps.append((answer["status"], {"response": answer}))
        for number, (name, data) in enumerate(steps):
            yield event({"type": f"response.{name}", "sequence_number": number, **data})

    def overflow(self, tokens: int, window: int) -> Overflow:
        return Overflow(
            f"Your input exceeds the context window of this model. It has {tokens} tokens, and the "
            f"maximum context length is {window} tokens.",
            "input",
        )

    def error_event(self, refusal: Refusal) -> str:
        # The API documents the flat fields, but the official client raises only for the nested ones.
        nested = self.error(refusal)
        return event({**nested["error"], **nested, "type": "error", "sequence_number": 0})

    def _resolved(self, item: Fields) -> Fields:
        if item.raw.get("type") != "item_reference":
            return item
        if (stored := self.access.response_items.get(item.need("id", str))) is None:
            raise item.bad("id", "This rollout has no such item.")
        return Fields(stored)


def _output_items(exchange: Exchange, status: str, toolbox: Toolbox) -> Iterator[Json]:
    message, functions = exchange.reply.message, called_functions(exchange)
    if reasoning := message.get("reasoning_content"):
        content = [{"type": "reasoning_text", "text": reasoning}]
        yield {"type": "reasoning", "id": new_id("rs_"), "summary": [], "content": content}
    if message["content"] or not functions:
        part = {"type": "output_text", "text": message["content"], "annotations": [], "logprobs": []}
        yield {
            "type": "message",
            "id": new_id("msg_"),
            "role": "assistant",
            "status": status,
            "content": [part],
        }
    for function in functions:
        call = _call_item(toolbox.origin_of(function["name"]), function["arguments"])
        yield {**call, "call_id": new_id("call_"), "status": status}


def _call_item(tool: Origin, arguments: Json) -> Json:
    if tool.kind == "tool_search":
        return {
            "type": "tool_search_call",
            "id": new_id("tsc_"),
            "execution": "client",
            "arguments": arguments,
        }
    named = {"name": tool.name} | ({"namespace": tool.namespace} if tool.namespace else {})
    if tool.kind == "custom":
        return {"type": "custom_tool_call", "id": new_id("ctc_"), **named, "input": custom_input(arguments)}
    written = json.dumps(arguments, ensure_ascii=False)
    return {"type": "function_call", "id": new_id("fc_"), **named, "arguments": written}


def _item_steps(item: Json) -> Iterator[tuple[str, Json]]:
    place = {"item_id": item["id"]}
    if item["type"] in ("function_call", "custom_tool_call"):
        key = "arguments" if item["type"] == "function_call" else "input"
        yield "output_item.added", {"item": {**item, "status": "in_progress", key: ""}}
        yield f"{item['type']}_{key}.delta", {**place, "delta": item[key]}
        yield f"{item['type']}_{key}.done", {**place, "name": item["name"], key: item[key]}
    elif item["type"] == "tool_search_call":
        yield "output_item.added", {"item": {**item, "status": "in_progress"}}
    else:
        [part], place = item["content"], {**place, "content_index": 0}
        yield "output_item.added", {"item": {**item, "status": "in_progress", "content": []}}
        yield "content_part.added", {**place, "part": {**part, "text": ""}}
        yield f"{part['type']}.delta", {**place, "delta": part["text"], "logprobs": []}
        yield f"{part['type']}.done", {**place, "text": part["text"], "logprobs": []}
        yield "content_part.done", {**place, "part": part}
    yield "output_item.done", {"item": item}
