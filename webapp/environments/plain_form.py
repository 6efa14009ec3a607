"""A short form that a serializer of the API checks, so that pages and API take the same input."""

from collections.abc import Mapping
from typing import Any

from rest_framework.fields import ChoiceField, empty
from rest_framework.serializers import Serializer

from rollouts.errors import InvalidInput
from webapp.pages.schema_forms import Input, Option
from webapp.pages.schema_forms.texts import text_of


class PlainForm:
    def __init__(self, serializer: type[Serializer[Any]], typed: Mapping[str, Any], **labels: str) -> None:
        self._serializer, fields = serializer, serializer().fields
        self.problems: list[str] = []
        """Those that belong to none of the inputs."""
        self.inputs = {
            name: Input(
                name=name,
                label=label,
                help=str(fields[name].help_text),
                path=name,
                widget=fields[name].style.get("widget", "line"),
                verbatim=fields[name].style.get("widget") == "text",
                text=text_of(typed.get(name) or "").replace("\r\n", "\n"),
                default="" if fields[name].default is empty else str(fields[name].default),
                required=fields[name].required,
            )
            for name, label in labels.items()
        }
        for name, node in self.inputs.items():
            if isinstance(field := fields[name], ChoiceField):
                node.widget, node.options = "select", [Option(str(each), str(each)) for each in field.choices]

    @property
    def status(self) -> int:
        return 400 if self.problems or any(each.problems for each in self.inputs.values()) else 200

    def values(self, **others: Any) -> dict[str, Any]:
        typed = {name: each.value() for name, each in self.inputs.items() if each.text.strip()}
        return checked(self._serializer, typed | others)

    def add_problems(self, problems: Mapping[str, str]) -> None:
        for name, text in problems.items():
            (self.inputs[name].problems if name in self.inputs else self.problems).append(text)


def checked(serializer: type[Serializer[Any]], data: dict[str, Any]) -> dict[str, Any]:
    body = serializer(data=data)
    if not body.is_valid():
        raise InvalidInput({name: _first_message(found) for name, found in body.errors.items()})
    return dict(body.validated_data)


def _first_message(found: Any) -> str:
    """A list's problems come by position."""
    return _first_message(next(iter(found.values()))) if isinstance(found, dict) else str(found[0])
