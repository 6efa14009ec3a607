"""The REST classes that keep a request within its user's projects."""

from contextlib import nullcontext
from typing import Any, ClassVar, cast

from django.db import transaction
from django.db.models import Model, QuerySet
from django.http import HttpRequest, HttpResponseBase
from django.utils.http import parse_etags
from rest_framework import mixins, serializers, viewsets
from rest_framework.exceptions import APIException
from rest_framework.serializers import Serializer

from webapp.accounts.models import User
from webapp.api.serializers import validated
from webapp.pages.edits import digest_of, lock
from webapp.projects.ownership import project_path
from webapp.projects.scope import require_role, visible

EDITABLE = (
    "name",
    "tags",
    "notes",
    "archived",
    "current",
    "url",
    "events",
    "project",
    "enabled_at",
    "role",
)
"""The columns that an edit can change, in whichever records have them. So a run's ETag outlasts its steps."""
EDITS = ("PUT", "PATCH")


class Outdated(APIException):
    status_code = 412
    default_detail = (
        "Nothing was saved, because If-Match is not this record's ETag: it has changed since you read it. "
        "Read it again, and make your change to that."
    )


def etag_of(record: Model) -> str:
    fields = (field for field in record._meta.concrete_fields if field.name in EDITABLE)
    return f'"{digest_of([field.value_from_object(record) for field in fields])}"'


class Records(mixins.RetrieveModelMixin, viewsets.GenericViewSet[Any]):
    """Records by id. Their lists put the newest first."""

    lookup_value_converter = "int"
    ordering: ClassVar[list[str]] = ["-id"]
    _found: Model | None = None

    def dispatch(self, request: HttpRequest, *args: Any, **kwargs: Any) -> HttpResponseBase:
        is_conditional = request.method in EDITS and "If-Match" in request.headers
        with transaction.atomic() if is_conditional else nullcontext():
            response = super().dispatch(request, *args, **kwargs)
            if self._found and response.status_code == 200 and self._has_versions:
                if request.method in EDITS:
                    self._found.refresh_from_db()
                response["ETag"] = etag_of(self._found)
            return response

    @property
    def _has_versions(self) -> bool:
        return hasattr(self, "patch") and self.action in ("retrieve", "update", "partial_update")

    def get_object(self) -> Any:
        is_first, record = self._found is None, super().get_object()
        self._found = record
        if is_first and self.request.method in EDITS and (wanted := self.request.headers.get("If-Match")):
            lock(record)
            # A proxy that compresses the answer makes its tag a weak one.
            if not {"*", etag_of(record)} & {tag.removeprefix("W/") for tag in parse_etags(wanted)}:
                raise Outdated
        return record

    @property
    def user(self) -> User:
        return cast(User, self.request.user)

    def filter_queryset(self, queryset: QuerySet[Any]) -> QuerySet[Any]:
        model: type[Model] = queryset.model
        return super().filter_queryset(visible(queryset) if project_path(model) else queryset)

    def body(self, serializer: type[Serializer[Any]], **options: Any) -> dict[str, Any]:
        return validated(serializer, self.request.data, **options)


class IdField(serializers.PrimaryKeyRelatedField[Any]):
    """A record of another project is refused in the same words as one that does not exist."""

    def get_queryset(self) -> QuerySet[Any]:
        return visible(cast(QuerySet[Any], self.queryset))

    def to_internal_value(self, data: Any) -> Any:
        require_role(record := super().to_internal_value(data))
        return record


def id_field(records: QuerySet[Any], **options: Any) -> "serializers.PrimaryKeyRelatedField[Any]":
    return IdField(
        queryset=records,
        pk_field=serializers.IntegerField(),
        error_messages={"does_not_exist": f"There is no {records.model._meta.verbose_name} {{pk_value}}."},
        **options,
    )
