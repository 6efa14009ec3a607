"""The REST classes that keep a request within its user's projects."""

from typing import Any, ClassVar, cast

from django.db.models import Model, QuerySet
from rest_framework import mixins, serializers, viewsets
from rest_framework.serializers import Serializer

from webapp.accounts.models import User
from webapp.api.serializers import validated
from webapp.projects.ownership import project_path
from webapp.projects.scope import require_role, visible


class Records(mixins.RetrieveModelMixin, viewsets.GenericViewSet[Any]):
    """Records by id. Their lists put the newest first."""

    lookup_value_converter = "int"
    ordering: ClassVar[list[str]] = ["-id"]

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
