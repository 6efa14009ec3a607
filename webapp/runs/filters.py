"""The filters of `GET runs/`."""

import json

import django_filters
from django.db.models import F, Func, QuerySet, TextField, Value

from webapp.api.filters import AnyOf, Moment, ProjectRecordFilters, WholeNumber
from webapp.jobs.models import Status
from webapp.projects.relabelling import LabelFilters
from webapp.runs.models import Run

# Settings are stored as text, which Postgres's JSON types would refuse if any of them held a NUL.
MODEL = Func(
    F("config"), Value(r'"model":"((?:[^"\\]|\\.)*)"'), function="substring", output_field=TextField()
)


class RunFilters(LabelFilters, ProjectRecordFilters):
    status = AnyOf(choices=Status.choices)
    kind = django_filters.ChoiceFilter(choices=Run.Kind.choices)
    environment = WholeNumber("environments__revision__environment")
    sweep = WholeNumber("sweep_member__sweep")
    model = django_filters.CharFilter(method="of_model", help_text="Exactly its `config.model`.")
    ended_after = Moment("ended_at", "gte", help_text="From this date or time on.")
    ended_before = Moment("ended_at", "lt", help_text="Before this date or time.")

    searched = ("name", "model_name", "error")

    def filter_queryset(self, queryset: QuerySet[Run]) -> QuerySet[Run]:
        return super().filter_queryset(queryset.alias(model_name=MODEL))

    def of_model(self, runs: QuerySet[Run], _: str, name: str) -> QuerySet[Run]:
        return runs.filter(**{"model_name": json.dumps(name, ensure_ascii=False)[1:-1]})
