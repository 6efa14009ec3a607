"""Agents validate a tool call against its schema, and may send it back with the defaults filled in."""

from typing import Any

from rollouts.chat.json_values import comparable
from rollouts.chat.parameter_types import referenced


def without_defaults(value: Any, schema: Any, root: Any = None) -> Any:
    """The arguments, less those that say what leaving them out would say, at any depth."""
    root = schema if root is None else root
    schema = _plain(schema, root)
    if isinstance(value, list):
        return [without_defaults(item, schema.get("items"), root) for item in value]
    if not isinstance(value, dict) or not isinstance(properties := schema.get("properties"), dict):
        return value
    required = schema["required"] if isinstance(schema.get("required"), list) else []
    return {
        key: without_defaults(item, properties.get(key), root)
        for key, item in value.items()
        if not _is_default(item, properties.get(key), is_required=key in required)
    }


def _is_default(value: Any, schema: Any, *, is_required: bool) -> bool:
    if not isinstance(schema, dict):
        return False
    if "default" in schema:
        return comparable(value) == comparable(schema["default"])
    return value is None and not is_required


def _plain(schema: Any, root: Any) -> dict[str, Any]:
    """Looks through what pydantic and zod write for an optional value, and for a nested model."""
    match schema:
        case {"anyOf": [only, {"type": "null"}]} | {"allOf": [only]}:
            schema = only
    match schema:
        case {"$ref": str(reference)}:
            schema = referenced(reference, root)
    return schema if isinstance(schema, dict) else {}
