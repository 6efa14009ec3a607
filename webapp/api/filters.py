from datetime import UTC
from typing import Any

import django_filters
from django import forms
from django.db.models import Q, QuerySet
from django_filters.fields import IsoDateTimeField
from drf_spectacular.utils import extend_schema_field

MAX_SEARCH_LENGTH = 200


@extend_schema_field(int)
class WholeNumber(django_filters.NumberFilter):
    """An id or a step. django-filter's own number would take 1.5, and numbers that no column holds."""

    field_class = forms.IntegerField

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, min_value=0, max_value=2**63 - 1, **kwargs)


class MomentField(IsoDateTimeField):
    """In UTC, since Postgres refuses offsets that ISO 8601 allows."""

    def to_python(self, value: Any) -> Any:
        try:
            return (moment := super().to_python(value)) and moment.astimezone(UTC)
        except OverflowError:
            raise forms.ValidationError("This time is out of range.") from None


class Moment(django_filters.IsoDateTimeFilter):
    field_class = MomentField


class AnyOf(django_filters.BaseInFilter, django_filters.ChoiceFilter):
    """One or more choices, separated by commas."""


class AnyTextOf(django_filters.BaseInFilter, django_filters.CharFilter):
    """One or more texts, separated by commas."""


class ProjectRecordFilters(django_filters.FilterSet):
    project = WholeNumber()
    name = django_filters.CharFilter(help_text="The exact name.")
    search = django_filters.CharFilter(
        method="having_words",
        max_length=MAX_SEARCH_LENGTH,
        help_text="Words that must all be in the name, or in a run's model or error, in any case.",
    )
    created_by = WholeNumber(help_text="A user's id.")
    creator = django_filters.CharFilter(method="made_by", help_text="A user's name, or `me`.")
    created_after = Moment(
        "created_at", "gte", help_text="From this ISO 8601 date or time on. UTC, unless it has an offset."
    )
    created_before = Moment("created_at", "lt", help_text="Before this date or time.")

    searched: tuple[str, ...] = ("name",)

    def having_words(self, records: QuerySet[Any], _: str, text: str) -> QuerySet[Any]:
        for word in text.split():
            found = ((f"{field}__icontains", word) for field in self.searched)
            records = records.filter(Q(*found, _connector=Q.OR))
        return records

    def made_by(self, records: QuerySet[Any], _: str, name: str) -> QuerySet[Any]:
        return records.filter(created_by__username=self.request.user.username if name == "me" else name)
