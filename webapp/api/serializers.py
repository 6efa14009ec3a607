"""The base of every request body, and the fields that several of them share."""

import difflib
from typing import Any

from drf_spectacular.utils import extend_schema_field
from rest_framework import serializers

from rollouts.errors import InvalidInput
from webapp.errors import MAX_NAME_LENGTH

JOB_FIELDS = ["status", "phase", "error", "created_by", "created_at", "started_at", "ended_at"]


class Body(serializers.Serializer[Any]):
    """Refuses keys that it does not know. Read-only ones are ignored, so that a result can be sent back."""

    def to_internal_value(self, data: Any) -> Any:
        if unknown := [key for key in data if key not in self.fields]:
            raise InvalidInput({key: f"Unknown field. {self._hint(key)}" for key in unknown[:20]})
        return super().to_internal_value(data)

    def _hint(self, key: str) -> str:
        known = [name for name, field in self.fields.items() if not field.read_only]
        guess = difflib.get_close_matches(key[:100], known, n=1)
        return f"Did you mean '{guess[0]}'?" if guess else f"The fields here are: {', '.join(known)}."


def name_field() -> serializers.CharField:
    return serializers.CharField(max_length=MAX_NAME_LENGTH)


def json_field(schema: dict[str, Any], **options: Any) -> serializers.JSONField:
    """Any JSON, documented as `schema`. The services validate it."""

    @extend_schema_field(schema)
    class Documented(serializers.JSONField):
        pass

    return Documented(**options)


def number_field(least: int, most: int, **options: Any) -> serializers.IntegerField:
    return serializers.IntegerField(min_value=least, max_value=most, **options)


def validated(serializer: type[serializers.Serializer[Any]], data: Any, **options: Any) -> dict[str, Any]:
    checked = serializer(data=data, **options)
    checked.is_valid(raise_exception=True)
    return dict(checked.validated_data)
