"""From a JSON Schema, and text by dotted name, to a form's parts."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from webapp.pages.schema_forms.nodes import (
    Choice,
    Input,
    Node,
    Option,
    Pairs,
    Repeated,
    Section,
    Variant,
    Widget,
    rows,
)
from webapp.pages.schema_forms.texts import EMPTY, is_command, joined, label_of, text_of

Schema = dict[str, Any]
LONG_TEXT = 10_000
SHOWN_LAST = ("mounts", "network")
"""They come from a base class, so pydantic lists them before a provider's own settings."""


@dataclass(frozen=True)
class Builder:
    definitions: Schema
    typed: Mapping[str, str]
    folded: frozenset[str] = frozenset()
    """Keys that are seldom needed, wherever they occur."""
    starters: Mapping[str, str] = field(default_factory=dict)
    """Text to begin with in a variant that is not yet chosen, by `tag.key`."""
    id_prefix: str = ""

    def node(self, schema: Schema, name: str, path: str, *, required: bool = False) -> Node:
        nullable = {"type": "null"} in schema.get("anyOf", [])
        schema = self._resolved(schema)
        common: dict[str, Any] = {
            "name": name,
            "path": path,
            "id": self.id_prefix + name,
            "label": label_of(name.rpartition(".")[2]),
            "help": schema.get("description", ""),
        }
        if "discriminator" in schema:
            return self._choice(schema, common)
        if "properties" in schema:
            section = self._section(schema, common)
            # A section whose defaults are all null or empty says the same whether it is there or not.
            defaults = (each.get("default", 0) for each in schema["properties"].values())
            if nullable and any(each not in (None, []) for each in defaults):
                section.switched_on = bool(self.typed.get(name))
                section.help = self.definitions[schema["title"]].get("description") or section.help
            return section
        if {"discriminator", "properties"} & set(self._resolved(schema.get("items", {}))):
            return self._repeated(schema["items"], common)
        if _is_text_by_name(schema):
            return self._pairs(common)
        return self._input(schema, common, required=required, nullable=nullable)

    def _resolved(self, schema: Schema) -> Schema:
        """Without references or an alternative of null. What is said of the field outranks its class."""
        kinds = [each for each in schema.get("anyOf", []) if each != {"type": "null"}]
        if len(kinds) == 1:
            schema = {**kinds[0], **schema}
        if "$ref" in schema:
            definition = self.definitions[schema["$ref"].rpartition("/")[2]]
            schema = {**definition, **schema, "title": definition["title"]}
        return schema

    def _section(self, schema: Schema, common: dict[str, Any], skipped: str = "") -> Section:
        name, path, required = common["name"], common["path"], schema.get("required", [])
        nodes = [
            self.node(each, joined(name, key), joined(path, key), required=key in required)
            for key, each in schema["properties"].items()
            if key != skipped
        ]
        nodes.sort(key=lambda node: node.key in SHOWN_LAST)
        return Section(
            **common,
            children=[node for node in nodes if node.key not in self.folded],
            folded=[node for node in nodes if node.key in self.folded],
        )

    def _choice(self, schema: Schema, common: dict[str, Any]) -> Choice:
        key, references = schema["discriminator"]["propertyName"], schema["discriminator"]["mapping"]
        name = joined(common["name"], key)
        grouped = [
            (
                [tag for tag, reference in references.items() if reference == each["$ref"]],
                self._resolved(each),
            )
            for each in schema["oneOf"]
        ]
        offered = [tag for tags, _ in grouped for tag in tags]
        untouched = (schema.get("default") or {}).get(key) or offered[0]
        chosen = self.typed.get(name) or untouched
        variants = []
        for tags, variant in grouped:
            typed = self.typed if chosen in tags and name in self.typed else self._started(tags[0], common)
            builder = replace(self, typed=typed, id_prefix=f"{self.id_prefix}{tags[0]}-")
            about = {"id": builder.id_prefix + common["name"], "help": variant.get("description", "")}
            variants.append(Variant(tags, builder._section(variant, common | about, skipped=key)))
        tag = Input(
            name=name,
            path=joined(common["path"], key),
            id=self.id_prefix + name,
            label=label_of(key),
            widget="select",
            text=chosen,
            untouched=untouched,
            options=[Option(tag, tag) for tag in offered],
            required=True,
        )
        return Choice(**common, tag=tag, variants=variants)

    def _started(self, tag: str, common: dict[str, Any]) -> dict[str, str]:
        return {
            common["name"] + key.removeprefix(tag): text
            for key, text in self.starters.items()
            if key.startswith(f"{tag}.")
        }

    def _repeated(self, schema: Schema, common: dict[str, Any]) -> Repeated:
        def item(name: str, path: str) -> Node:
            return self.node(schema, name, path)

        return replace(rows(common["name"], self.typed, item, path=common["path"]), **common)

    def _pairs(self, common: dict[str, Any]) -> Pairs:
        name, holds_files = common["name"], common["name"].endswith("files")
        typed = _as_rows(name, self.typed[name]) if name in self.typed else self.typed

        def field(name: str, label: str, widget: Widget = "line") -> Input:
            return Input(
                name=name, id=self.id_prefix + name, label=label, widget=widget, text=typed.get(name, "")
            )

        def pair(name: str, path: str) -> Node:
            key = field(f"{name}.key", "File name" if holds_files else "Name")
            value = field(f"{name}.value", *(("Content", "code") if holds_files else ("Value", "line")))
            value.path = joined(common["path"], key.text.strip()) if key.text.strip() else path
            layout = "" if holds_files else "pair"
            return Section(name=name, id=self.id_prefix + name, children=[key, value], layout=layout)

        made = rows(name, typed, pair, add="Add a file" if holds_files else "Add")
        return Pairs(**{**vars(made), **common})

    def _input(self, schema: Schema, common: dict[str, Any], *, required: bool, nullable: bool) -> Input:
        default = schema.get("default")
        choices = [True, False] if schema.get("type") == "boolean" else schema.get("enum", [])
        choices = [schema["const"]] if "const" in schema else choices
        empty = self.typed.get(common["name"] + EMPTY, "") if default not in (None, []) else ""
        return Input(
            **common,
            widget="select" if choices else _widget(schema, common["name"]),
            text=self.typed.get(common["name"], empty),
            default="" if default in (None, {}) else text_of(default, common["name"]),
            options=[Option(text_of(choice), text_of(choice)) for choice in choices],
            required=required,
            takes_null=nullable and default is not None,
            verbatim=schema.get("maxLength", 0) >= LONG_TEXT,
        )


def _is_text_by_name(schema: Schema) -> bool:
    values = [schema.get("additionalProperties"), *schema.get("patternProperties", {}).values()]
    return any(isinstance(each, dict) and each.get("type") == "string" for each in values)


def _as_rows(name: str, whole: str) -> dict[str, str]:
    """A stored mapping, which `flatten` wrote as JSON, as if its rows had been typed."""
    try:
        pairs = json.loads(whole).items()
    except (ValueError, AttributeError, RecursionError):
        return {}
    return {
        f"{name}.{index}.{part}": str(text)
        for index, pair in enumerate(pairs)
        for part, text in zip(("key", "value"), pair, strict=True)
    }


def _widget(schema: Schema, name: str) -> Widget:
    match schema:
        case {"type": "array", "items": {"type": "string"}}:
            return "command" if is_command(name) else "lines"
        case {"type": "array" | "object"}:
            return "json"
        case {"maxLength": length} if length > LONG_TEXT:
            return "code" if name.endswith(".code") else "text"
    return "line"
