"""Reads a request's JSON so that every complaint names its field. Unknown fields are ignored."""

from collections.abc import Callable
from typing import Any, TypeVar

from rollouts.chat.json_values import read_json
from rollouts.gateway.refusals import BadField
from rollouts.images.content import Content, Part, as_reference, is_image_part, joined
from rollouts.images.image import BadImage
from rollouts.images.references import image_of
from rollouts.redaction import shortened

T = TypeVar("T")
Json = dict[str, Any]
_KINDS = {str: "a string", bool: "true or false", int: "an integer", list: "an array", dict: "an object"}
_TEXT_PARTS = {
    "text": "text",
    "input_text": "text",
    "output_text": "text",
    "reasoning_text": "text",
    "summary_text": "text",
    "refusal": "refusal",
}


class Fields:
    def __init__(self, value: Any, path: str = "") -> None:
        if not isinstance(value, dict):
            raise BadField(path or "body", "This must be an object.")
        self.raw: Json = value
        self._path = path

    def bad(self, name: str, problem: str) -> BadField:
        return BadField(self._path_of(name), problem)

    def get(self, name: str, kind: type[T], default: T) -> T:
        """Null counts as absent."""
        return default if self.raw.get(name) is None else self.need(name, kind)

    def need(self, name: str, kind: type[T]) -> T:
        value = self.raw.get(name)
        if not isinstance(value, kind):
            raise self.bad(name, "This is required." if value is None else f"This must be {_KINDS[kind]}.")
        return value

    def choice(self, name: str, *allowed: str, default: str | None = None) -> str:
        value = self.need(name, str) if default is None else self.get(name, str, default)
        if value not in allowed:
            raise self.bad(
                name, f"'{shortened(value, 80)}' is not supported. Use one of: {', '.join(allowed)}."
            )
        return value

    def object(self, name: str) -> "Fields":
        return Fields(self.get(name, dict, {}), self._path_of(name))

    def objects(self, name: str) -> list["Fields"]:
        path = self._path_of(name)
        return [Fields(item, f"{path}[{index}]") for index, item in enumerate(self.get(name, list, []))]

    def text(self, name: str, read_part: Callable[["Fields"], str] | None = None) -> str:
        """A string, or text parts joined by newlines."""
        if isinstance(self.raw.get(name), list):
            return "\n".join(map(read_part or Fields.part_text, self.objects(name)))
        return self.get(name, str, "")

    def content(self, name: str, read_text: Callable[["Fields"], str] | None = None) -> Content:
        """As `text`, where images may stand too."""
        parts = self.raw.get(name)
        if isinstance(parts, list) and any(map(is_image_part, parts)):
            return joined(part.piece(read_text) for part in self.objects(name))
        return self.text(name, read_text)

    def piece(self, read_text: Callable[["Fields"], str] | None = None) -> str | Part:
        if not is_image_part(self.raw):
            return (read_text or Fields.part_text)(self)
        try:
            image_of(found := as_reference(self.raw))  # A hash alone opens nothing.
        except BadImage as error:
            raise BadField(self._path, str(error)) from None
        return found

    def part_text(self) -> str:
        kind = self.need("type", str)
        if kind not in _TEXT_PARTS:
            allowed = "Only text may stand here" if is_image_part(self.raw) else "Send text or images"
            raise self.bad("type", f"'{shortened(kind, 80)}' is not supported. {allowed}.")
        return self.need(_TEXT_PARTS[kind], str)

    def arguments(self, name: str) -> Json:
        """A tool call's arguments, which templates take as an object and most APIs send as its JSON."""
        value = self.raw.get(name) or {}
        try:
            value = read_json(value) if isinstance(value, str) else value
        except ValueError as error:
            raise self.bad(name, f"This is not valid JSON: {error}.") from None
        return Fields(value, self._path_of(name)).raw

    def refuse(self, *names: str) -> None:
        for name in names:
            if self.raw.get(name):
                raise self.bad(name, "This is not supported.")

    def _path_of(self, name: str) -> str:
        return f"{self._path}.{name}" if self._path else name
