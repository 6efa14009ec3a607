"""A session's tools, and a user's adapter that calls them and asks us for each turn."""

import contextlib
import importlib
import json
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from rollouts.sandbox.values import json_values


class GuardedSession:
    """A session that records its tool calls, and answers the model's mistakes where it would raise."""

    def __init__(self, session: Any, prompt: list[dict[str, Any]]) -> None:
        self._session, self._prompt = session, prompt
        self.tool_trace: list[dict[str, Any]] = []
        self.last_reward: Any = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._session, name)

    def initial_messages(self) -> list[dict[str, Any]]:
        """The session's own. The environment's prompt supplies the roles that they lack."""
        own = list(self._session.initial_messages())
        roles = {message["role"] for message in own}
        messages = [*own, *(message for message in self._prompt if message["role"] not in roles)]
        return sorted(messages, key=lambda message: message["role"] != "system") if self._prompt else own

    def call_tool(self, name: str, arguments: dict[str, Any]) -> Any:
        try:
            result = self._session.call_tool(name, arguments)
        except Exception as error:
            # OpenEnv's own client reports a rejected action as a RuntimeError that names the code.
            if not isinstance(error, KeyError | ValueError | TypeError) and "VALIDATION_ERROR" not in str(
                error
            ):
                raise
            text = f"{type(error).__name__}: {error}"
            result = SimpleNamespace(data=f"Error: {text}", done=False, metadata={}, error=text)
        fields = {field: getattr(result, field) for field in ("data", "done", "metadata", "error")}
        self.tool_trace.append({"tool_name": name, "arguments": arguments, "result": _plain(fields)})
        for holder in (result.data, result.metadata):
            if isinstance(holder, dict) and holder.get("reward") is not None:
                self.last_reward = holder["reward"]
        return result


def tool_schemas(tools: list[Any]) -> list[dict[str, Any]]:
    functions = (
        {"name": tool.name, "description": tool.description, "parameters": tool.input_schema}
        for tool in tools
    )
    return [{"type": "function", "function": function} for function in functions]


class _ContextFull(BaseException):
    """Unwinds the adapter, which has no way of its own to be told."""


def run_adapter(adapter: Any, session: GuardedSession, max_turns: int, ask: Callable[[Any], Any]) -> Any:
    """`ask` sends a conversation to the collector and gives the reply, or None if there is no room for one."""
    harness = importlib.import_module("openenv.core.harness")
    client = importlib.import_module("openenv.core.llm_client")
    issued: list[tuple[dict[str, Any], dict[str, Any]]] = []

    def as_sampled(messages: list[dict[str, Any]]) -> Any:
        """Earlier replies go back exactly as the policy gave them, so that their tokens are continued."""
        return _plain(
            [next((ours for theirs, ours in issued if theirs == each), _templated(each)) for each in messages]
        )

    def model_step(messages: list[dict[str, Any]], tools: list[Any], sampling: Any = None) -> Any:
        if (reply := ask({"messages": as_sampled(messages), "tools": tool_schemas(tools)})) is None:
            raise _ContextFull
        functions = (call["function"] for call in reply.get("tool_calls", ()))
        calls = [
            client.ToolCall(f"call_{len(issued)}_{index}", function["name"], function["arguments"])
            for index, function in enumerate(functions)
        ]
        response = client.LLMResponse(reply.get("content") or "", calls)
        issued.append((response.to_message_dict(), reply))
        return harness.ModelStepResult(response)

    try:
        result = adapter.run_white_box(model_step, session, harness.HarnessRunLimits(max_turns=max_turns))
    except _ContextFull:
        return {"ended": "context_full", "transcript": []}
    return {"ended": "stop" if result.done else "max_turns", "transcript": as_sampled(result.messages)}


def _templated(message: dict[str, Any]) -> dict[str, Any]:
    """Chat templates take a call's arguments as an object, where OpenAI's form has JSON text."""
    message = _plain(message)
    for call in message.get("tool_calls") or ():
        with contextlib.suppress(TypeError, ValueError):
            call["function"]["arguments"] = json.loads(call["function"]["arguments"])
    return message


def _plain(value: Any) -> Any:
    """JSON values. An observation, which is a pydantic model, becomes its fields."""
    if hasattr(value, "model_dump"):
        value = value.model_dump()
    if isinstance(value, dict):
        value = {key: _plain(item) for key, item in value.items()}
    return json_values(value)
