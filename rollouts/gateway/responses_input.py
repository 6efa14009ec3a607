"""Reads the tools and the input items of OpenAI's Responses."""

from rollouts.gateway.dialect import tool_call
from rollouts.gateway.fields import Fields, Json
from rollouts.gateway.toolbox import Origin, Toolbox, checked_function, custom_as_function
from rollouts.types import Message

TOOL_SEARCH = Origin("tool_search", "tool_search")
_CALLS = ("function_call", "custom_tool_call", "tool_search_call")
_OUTPUTS = ("function_call_output", "custom_tool_call_output")


def read_tools(tools: list[Fields], toolbox: Toolbox, *, loaded: bool = False) -> list[str]:
    """Gives the names that the model sees. `loaded` tools arrive within the conversation."""
    has_search = any(map(_is_clients_search, tools))
    names = []
    for tool in tools:
        for origin, function in _functions_of(tool):
            is_deferred = function.pop("defer_loading", False) and has_search
            toolbox.add(origin, function, deferred=loaded or is_deferred)
            names.append(origin.shown_name)
    return names


def _is_clients_search(tool: Fields) -> bool:
    return (tool.raw.get("type"), tool.raw.get("execution")) == ("tool_search", "client")


def _functions_of(tool: Fields) -> list[tuple[Origin, Json]]:
    if _is_clients_search(tool):
        about, schema = tool.get("description", str, ""), tool.get("parameters", dict, {})
        return [(TOOL_SEARCH, {"name": TOOL_SEARCH.name, "description": about, "parameters": schema})]
    # OpenAI's servers would run these. Codex offers web search unasked, and with every tool listed none is sought.
    if tool.need("type", str).startswith(("web_search", "tool_search")):
        return []
    if tool.choice("type", "function", "custom", "namespace") != "namespace":
        return [_function_of(tool, "")]
    members = [_function_of(each, tool.need("name", str)) for each in tool.objects("tools")]
    if members and (about := tool.get("description", str, "")):
        first = members[0][1]  # Once is enough: an MCP server's may run to pages.
        first["description"] = f"{about}\n\n{first.get('description') or ''}".strip()
    return members


def _function_of(tool: Fields, namespace: str) -> tuple[Origin, Json]:
    if tool.choice("type", "function", "custom") == "custom":
        origin = Origin("custom", tool.need("name", str), namespace)
        function = custom_as_function(tool) | {"defer_loading": tool.get("defer_loading", bool, False)}
    else:
        origin = Origin("function", tool.need("name", str), namespace)
        function = {key: value for key, value in checked_function(tool).items() if key != "type"}
    return origin, function | {"name": origin.shown_name}


def read_items(items: list[Fields], toolbox: Toolbox) -> list[Message]:
    """A reply arrives as several items (reasoning, text, calls), which become one message again."""
    messages: list[Message] = []

    def reply_without(*filled: str) -> Message:
        if not messages or messages[-1]["role"] != "assistant" or any(map(messages[-1].get, filled)):
            messages.append({"role": "assistant", "content": ""})
        return messages[-1]

    def definitions(item: Fields) -> str:
        return "\n".join(map(toolbox.definition_of, read_tools(item.objects("tools"), toolbox, loaded=True)))

    kinds = (
        "message",
        "reasoning",
        *_CALLS,
        *_OUTPUTS,
        "tool_search_output",
        "additional_tools",
        "agent_message",
    )
    for item in items:
        match kind := item.choice("type", *kinds, default="message"):
            case "reasoning":
                reply = reply_without("reasoning_content", "content", "tool_calls")
                reply["reasoning_content"] = item.text("content") or item.text("summary")
            case _ if kind in _CALLS:
                reply_without().setdefault("tool_calls", []).append(_read_call(kind, item))
            case _ if kind in (*_OUTPUTS, "tool_search_output"):
                result = (
                    item.content("output") if kind in _OUTPUTS else definitions(item) or "No tool was found."
                )
                messages.append(
                    {"role": "tool", "tool_call_id": item.need("call_id", str), "content": result}
                )
            case "additional_tools" if all(each["role"] in ("system", "developer") for each in messages):
                read_tools(item.objects("tools"), toolbox)
            case "additional_tools":
                messages.append({"role": "system", "content": f"You can now also use:\n{definitions(item)}"})
            case "agent_message":
                messages.append({"role": "user", "content": item.content("content", _agents_text)})
            case _ if item.choice("role", "system", "developer", "user", "assistant") == "assistant":
                reply_without("content")["content"] = item.text("content")
            case _:
                messages.append({"role": item.raw["role"], "content": item.content("content")})
    return messages


def _agents_text(part: Fields) -> str:
    """Codex takes what one of its agents tells another to be encrypted. From this model, it is plain."""
    is_sealed = part.raw.get("type") == "encrypted_content"
    return part.need("encrypted_content", str) if is_sealed else part.part_text()


def _read_call(kind: str, item: Fields) -> Json:
    id_ = item.need("call_id", str)
    if kind == "tool_search_call":
        return tool_call(id_, TOOL_SEARCH.name, item.arguments("arguments"))
    name = Origin("function", item.need("name", str), item.get("namespace", str, "")).shown_name
    is_custom = kind == "custom_tool_call"
    return tool_call(
        id_, name, {"input": item.need("input", str)} if is_custom else item.arguments("arguments")
    )
