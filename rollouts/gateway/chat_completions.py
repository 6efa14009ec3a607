"""OpenAI's Chat Completions, with vLLM's token-id fields."""

import json
import time
from collections.abc import Iterator

from rollouts.gateway.access import Access
from rollouts.gateway.dialect import Dialect, called_functions, event, new_id, tool_call
from rollouts.gateway.fields import Fields, Json
from rollouts.gateway.refusals import Overflow
from rollouts.gateway.toolbox import Origin, Toolbox, checked_function, custom_as_function, custom_input
from rollouts.image_tokens import plain_ids
from rollouts.policy import Exchange, sampler_of
from rollouts.types import Call, Message


class ChatCompletions(Dialect):
    def __init__(self, body: Fields, access: Access) -> None:
        super().__init__(body, access)
        body.refuse("functions", "audio", "continue_final_message")
        if body.get("n", int, 1) != 1:
            raise body.bad("n", "Only 1 is supported. Make a request for each reply.")
        self._with_ids = body.get("return_token_ids", bool, False)
        self._tokens_as_ids = body.get("return_tokens_as_token_ids", bool, False)
        self._with_stop_string = body.get("include_stop_str_in_output", bool, False)
        self._with_logprobs = body.get("logprobs", bool, False)
        self._alternatives = max(0, body.get("top_logprobs", int, 0))
        self._streams_usage = body.object("stream_options").get("include_usage", bool, False)

    def read_messages(self) -> list[Message]:
        if not (messages := self.body.objects("messages")):
            raise self.body.bad("messages", "At least one message is required.")
        return [_read_message(message) for message in messages]

    def read_tools(self) -> None:
        for tool in self.body.objects("tools"):
            if tool.choice("type", "function", "custom", default="function") == "custom":
                function = custom_as_function(tool.object("custom"))
                self.toolbox.add(Origin("custom", function["name"]), function)
            else:
                checked_function(tool.object("function"))
                self.toolbox.listed.append(tool.raw)

    def answer(self, exchange: Exchange) -> Json:
        call, message = exchange.call, _reply_message(exchange, self.toolbox)
        if self._with_stop_string and exchange.stop_string and "tool_calls" not in message:
            message["content"] += exchange.stop_string
        choice = {
            "index": 0,
            "message": message,
            "logprobs": {"content": self._logprobs(call)} if self._with_logprobs else None,
            "finish_reason": "tool_calls" if "tool_calls" in message else call.finish_reason,
        }
        answer = {
            "id": new_id("chatcmpl-"),
            "object": "chat.completion",
            "created": int(time.time()),
            "model": self.model,
            "choices": [choice],
            "usage": {
                "prompt_tokens": len(call.prompt_ids),
                "completion_tokens": len(call.output_ids),
                "total_tokens": len(call.prompt_ids) + len(call.output_ids),
            },
        }
        if self._with_ids:
            answer["prompt_token_ids"], choice["token_ids"] = plain_ids(call.prompt_ids), call.output_ids
        if (self._with_ids or self._tokens_as_ids) and not self.streams:
            # Where NeMo Gym's `vllm_model` server looks for them. Otherwise it would tokenise afresh.
            message["prompt_token_ids"] = plain_ids(call.prompt_ids)
            message["generation_token_ids"] = call.output_ids
            message["generation_log_probs"] = call.logprobs
        return answer

    def events(self, answer: Json) -> Iterator[str]:
        head = {key: answer[key] for key in ("id", "created", "model")} | {"object": "chat.completion.chunk"}
        [choice] = answer["choices"]

        def chunk(delta: Json, **fields: object) -> Json:
            return {**head, "choices": [{"index": 0, "delta": delta, "finish_reason": None, **fields}]}

        opening = chunk({"role": "assistant"})
        yield event(opening | _only(answer, "prompt_token_ids"))
        if reasoning := _only(choice["message"], "reasoning_content"):
            yield event(chunk(reasoning))
        yield event(chunk(_only(choice["message"], "content"), **_only(choice, "logprobs", "token_ids")))
        for index, call in enumerate(choice["message"].get("tool_calls", [])):
            yield event(chunk({"tool_calls": [{"index": index, **call}]}))
        yield event(chunk({}, finish_reason=choice["finish_reason"]))
        if self._streams_usage:
            yield event({**head, "choices": [], "usage": answer["usage"]})
        yield "data: [DONE]\n\n"

    def overflow(self, tokens: int, window: int) -> Overflow:
        return Overflow(
            f"This model's maximum context length is {window} tokens. However, your messages resulted in "
            f"{tokens} tokens. Please reduce the length of the messages.",
            "messages",
        )

    def _logprobs(self, call: Call) -> list[Json]:
        entries = [self._token(*each) for each in zip(call.output_ids, call.logprobs, strict=True)]
        for position, entry in enumerate(entries):
            top = (
                zip(call.top_ids[position], call.top_logprobs[position], strict=True) if call.top_ids else ()
            )
            entry["top_logprobs"] = [self._token(*each) for each in list(top)[: self._alternatives]]
        return entries

    def _token(self, id_: int, logprob: float) -> Json:
        text = f"token_id:{id_}" if self._tokens_as_ids else sampler_of(self.access.policy).chat.decode([id_])
        # JSON has no infinity; OpenAI and vLLM use the same floor.
        return {"token": text, "logprob": max(logprob, -9999.0), "bytes": list(text.encode())}


def _read_message(fields: Fields) -> Message:
    role = fields.choice("role", "system", "developer", "user", "assistant", "tool")
    message: Message = {
        "role": role,
        "content": (fields.text if role == "assistant" else fields.content)("content"),
    }
    if role == "tool":
        message["tool_call_id"] = fields.get("tool_call_id", str, "")
    elif role == "assistant":
        if reasoning := fields.get("reasoning_content", str, "") or fields.get("reasoning", str, ""):
            message["reasoning_content"] = reasoning
        if calls := fields.objects("tool_calls"):
            message["tool_calls"] = [_read_call(call) for call in calls]
    elif fields.raw.get("content") is None:
        raise fields.bad("content", "This is required.")
    return message


def _read_call(call: Fields) -> Json:
    if call.raw.get("type") == "custom":
        custom = call.object("custom")
        return tool_call(
            call.get("id", str, ""), custom.need("name", str), {"input": custom.need("input", str)}
        )
    function = call.object("function")
    return tool_call(call.get("id", str, ""), function.need("name", str), function.arguments("arguments"))


def _reply_message(exchange: Exchange, toolbox: Toolbox) -> Json:
    message = _only(exchange.reply.message, "role", "content", "reasoning_content")
    if functions := called_functions(exchange):
        message["content"] = message["content"] or None
        message["tool_calls"] = [{"id": new_id("call_"), **_call(each, toolbox)} for each in functions]
    return message


def _call(function: Json, toolbox: Toolbox) -> Json:
    name, arguments = function["name"], function["arguments"]
    if toolbox.origin_of(name).kind == "custom":
        return {"type": "custom", "custom": {"name": name, "input": custom_input(arguments)}}
    return {
        "type": "function",
        "function": {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False)},
    }


def _only(source: Json, *keys: str) -> Json:
    return {key: source[key] for key in keys if key in source}
