"""Anthropic's Messages."""

import json
import re
from collections.abc import Iterator

from rollouts.gateway.dialect import Dialect, called_functions, event, new_id, tool_call
from rollouts.gateway.fields import Fields, Json
from rollouts.gateway.refusals import Overflow, Refusal
from rollouts.gateway.toolbox import Origin
from rollouts.images.content import joined
from rollouts.policy import Exchange
from rollouts.types import Message

_ERROR_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    413: "request_too_large",
    424: "api_error",
}
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n?")
"""Claude Code's note to Anthropic's servers. It varies, and would keep prompts from sharing their start."""


class AnthropicMessages(Dialect):
    def read_messages(self) -> list[Message]:
        messages: list[Message] = []
        for turn in self.body.objects("messages"):
            role = turn.choice("role", "user", "assistant", "system")
            if not isinstance(turn.raw.get("content"), list):
                messages.append({"role": role, "content": turn.need("content", str)})
            elif role == "assistant":
                messages.append(_read_reply(turn.objects("content")))
            else:
                messages += self._read_results_and_text(role, turn.objects("content"))
        if not messages:
            raise self.body.bad("messages", "At least one message is required.")
        if messages[-1]["role"] == "assistant":
            raise self.body.bad("messages", "Prefilling a reply is not supported. End with a user message.")
        system = _BILLING_LINE.sub("", self.body.text("system"))
        return ([{"role": "system", "content": system}] if system else []) + messages

    def read_tools(self) -> None:
        tools = self.body.objects("tools")
        # Anthropic's servers would run such a search. With every tool listed, none is needed.
        own = [tool for tool in tools if not tool.get("type", str, "").startswith("tool_search_tool")]
        for tool in own:
            self._add_tool(tool, deferred=tool.get("defer_loading", bool, False) and len(own) == len(tools))

    def answer(self, exchange: Exchange) -> Json:
        call, message, functions = exchange.call, exchange.reply.message, called_functions(exchange)
        blocks: list[Json] = []
        if reasoning := message.get("reasoning_content"):
            # Some clients send back only thinking that has a signature. Nothing checks it here.
            blocks.append({"type": "thinking", "thinking": reasoning, "signature": "unsigned"})
        if message["content"] or not functions:
            blocks.append({"type": "text", "text": message["content"]})
        blocks += [
            {"type": "tool_use", "id": new_id("toolu_"), "name": each["name"], "input": each["arguments"]}
            for each in functions
        ]
        ending = "end_turn" if call.finish_reason == "stop" else "max_tokens"
        stop_sequence = None if functions else exchange.stop_string
        return {
            "id": new_id("msg_"),
            "type": "message",
            "role": "assistant",
            "model": self.model,
            "content": blocks,
            "stop_reason": "tool_use" if functions else "stop_sequence" if stop_sequence else ending,
            "stop_sequence": stop_sequence,
            "usage": {"input_tokens": len(call.prompt_ids), "output_tokens": len(call.output_ids)},
        }

    def events(self, answer: Json) -> Iterator[str]:
        begun: Json = {
            **answer,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": {**answer["usage"], "output_tokens": 0},
        }
        yield event({"type": "message_start", "message": begun})
        for index, block in enumerate(answer["content"]):
            empty, deltas = _in_deltas(block)
            yield event({"type": "content_block_start", "index": index, "content_block": empty})
            for delta in deltas:
                yield event({"type": "content_block_delta", "index": index, "delta": delta})
            yield event({"type": "content_block_stop", "index": index})
        ending = {"stop_reason": answer["stop_reason"], "stop_sequence": answer["stop_sequence"]}
        yield event({"type": "message_delta", "delta": ending, "usage": answer["usage"]})
        yield event({"type": "message_stop"})

    def overflow(self, tokens: int, window: int) -> Overflow:
        # The longest prompt leaves room for one token.
        return Overflow(f"prompt is too long: {tokens} tokens > {window - 1} maximum", "messages")

    @staticmethod
    def error(refusal: Refusal) -> Json:
        kind = _ERROR_TYPES.get(refusal.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": refusal.message}}

    def _add_tool(self, tool: Fields, *, deferred: bool) -> str:
        tool.choice("type", "custom", default="custom")
        name, about = tool.need("name", str), tool.get("description", str, "")
        function = {"name": name, "description": about, "parameters": tool.need("input_schema", dict)}
        self.toolbox.add(Origin("function", name), function, deferred=deferred)
        return name

    def _read_results_and_text(self, role: str, blocks: list[Fields]) -> list[Message]:
        results: list[Message] = []
        pieces = []
        for block in blocks:
            if block.raw.get("type") == "tool_result":
                id_, content = block.need("tool_use_id", str), block.content("content", self._block_text)
                results.append({"role": "tool", "tool_call_id": id_, "content": content})
            else:
                pieces.append(block.piece(self._block_text))
        return results + ([{"role": role, "content": joined(pieces)}] if pieces else [])

    def _block_text(self, block: Fields) -> str:
        """A tool that the conversation loads is defined in place, as Anthropic's servers do it."""
        match block.raw.get("type"):
            case "tool_reference":
                return self.toolbox.definition_of(block.need("tool_name", str))
            case "tool_addition":
                tool = block.object("tool")
                if tool.choice("type", "tool_reference", "tool_definition") == "tool_reference":
                    name = tool.need("name", str)
                else:
                    name = self._add_tool(tool.object("definition"), deferred=True)
                return f"You can now also use:\n{self.toolbox.definition_of(name)}"
            case "tool_removal":
                return f"You can no longer use {block.object('tool').need('name', str)}."
        return block.part_text()


def _read_reply(blocks: list[Fields]) -> Message:
    message: Message = {"role": "assistant"}
    texts = []
    for block in blocks:
        match block.choice("type", "text", "thinking", "redacted_thinking", "tool_use"):
            case "text":
                texts.append(block.part_text())
            case "thinking":
                message["reasoning_content"] = block.need("thinking", str)
            case "tool_use":
                call = tool_call(block.need("id", str), block.need("name", str), block.arguments("input"))
                message.setdefault("tool_calls", []).append(call)
    return {**message, "content": "\n".join(texts)}


def _in_deltas(block: Json) -> tuple[Json, list[Json]]:
    """The block as it starts, and the deltas that fill it."""
    if block["type"] == "tool_use":
        return {**block, "input": {}}, [
            {"type": "input_json_delta", "partial_json": json.dumps(block["input"])}
        ]
    keys = [key for key in ("text", "thinking", "signature") if key in block]
    return block | dict.fromkeys(keys, ""), [{"type": f"{key}_delta", key: block[key]} for key in keys]
