"""Structured output. The schema is shown to the model and not enforced, since training needs its own distribution."""

import json

from rollouts.gateway.fields import Fields

JSON_FORMATS = ("json_object", "json_schema")


def asked_formats(body: Fields) -> list[Fields]:
    """Where Chat Completions, Responses, Messages and its beta have it."""
    nested = [body.object(name).object("format") for name in ("text", "output_config")]
    return [body.object("response_format"), *nested, body.object("output_format")]


def format_instruction(body: Fields) -> str:
    """For the system message. Empty unless the request asks for JSON."""
    asked = next((each for each in asked_formats(body) if each.get("type", str, "") in JSON_FORMATS), None)
    if asked is None:
        return ""
    details = asked.object("json_schema") if asked.raw.get("json_schema") is not None else asked
    if not (schema := details.get("schema", dict, {})):
        return "Give your final answer as one JSON object, with no other text."
    lines = [
        "Give your final answer as JSON that matches this JSON Schema, with no other text.",
        details.get("description", str, ""),
        json.dumps(schema, ensure_ascii=False),
    ]
    return "\n".join(filter(None, lines))
