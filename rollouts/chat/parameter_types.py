"""The JSON types that a tool's parameters may have, for call forms that write every value as text."""

from collections.abc import Iterator
from typing import Any

_TYPE_NAMES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}


def with_plain_types(tool: dict[str, Any]) -> dict[str, Any]:
    """transformers takes a parameter for a string if only `$ref`, `allOf`, `enum` or `const` gives its type."""
    function = tool.get("function", tool)
    match root := function.get("parameters"):
        case {"properties": dict(properties)}:
            plain = {key: {"type": list(_types(schema, root, set()))} for key, schema in properties.items()}
            return {"name": function.get("name"), "parameters": {"properties": plain}}
    return tool


def _types(schema: Any, root: dict[str, Any], followed: set[str]) -> Iterator[Any]:
    match schema:
        case {"type": str(name)}:
            yield name
        case {"type": list(names)}:
            yield from names
        case {"const": value}:
            yield _TYPE_NAMES.get(type(value))
        case {"enum": list(values)}:
            yield from dict.fromkeys(_TYPE_NAMES.get(type(value)) for value in values)
        case {"$ref": str(reference)} if reference not in followed:
            followed.add(reference)
            yield from _types(referenced(reference, root), root, followed)
        case {"anyOf": list(parts)} | {"oneOf": list(parts)} | {"allOf": list(parts)}:
            for part in parts:
                yield from _types(part, root, followed)
    if isinstance(schema, dict) and schema.get("nullable"):
        yield "null"


def referenced(reference: str, root: dict[str, Any]) -> Any:
    target: Any = root
    for key in reference.split("/")[1:]:
        target = target.get(key) if isinstance(target, dict) else None
    return target
