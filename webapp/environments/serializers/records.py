from typing import Any

from rest_framework import serializers

from webapp.accounts.models import Project
from webapp.api.schema import settings_schemas
from webapp.api.serializers import JOB_FIELDS, Body, json_field, name_field
from webapp.environments.models import ConnectionTest, Dataset, Environment, Task
from webapp.errors import MAX_NAME_LENGTH
from webapp.projects.api_base import id_field


class UploadSerializer(Body):
    name = name_field()
    file = serializers.FileField(allow_empty_file=True, help_text="CSV, TSV, JSONL, JSON, Parquet or Excel.")
    sheet = serializers.CharField(required=False, allow_blank=True, help_text="Of a workbook with several.")
    project = id_field(Project.objects.all(), required=False, allow_null=True)


class DatasetSerializer(serializers.ModelSerializer[Dataset]):
    columns = serializers.ListField(child=serializers.CharField())

    class Meta:
        model = Dataset
        fields = [
            "id",
            "name",
            "project",
            "row_count",
            "columns",
            "discovered",
            "origin",
            "held_out",
            "created_by",
            "created_at",
        ]


class RowSerializer(serializers.ModelSerializer[Task]):
    data = json_field({"type": "object"}, help_text="The row.")  # type: ignore[assignment]

    class Meta:
        model = Task
        fields = ["index", "data"]


def _dataset_field(name: str, **options: Any) -> "serializers.PrimaryKeyRelatedField[Any]":
    return id_field(
        Dataset.objects.all(), source=f"current.{name}", required=False, allow_null=True, **options
    )


def _secrets_field() -> serializers.JSONField:
    return json_field(
        {"type": "object", "additionalProperties": {"type": ["string", "null"]}},
        write_only=True,
        required=False,
        help_text="Values by name. Null deletes one, and those that are left out stay as they are.",
    )


class WithSpec(Body):
    """Has the fields of `EnvironmentSpec` at its top level, and gathers them under `spec`."""

    spec_source = "spec"

    def get_fields(self) -> dict[str, Any]:
        spec = {
            name: json_field(schema, source=f"{self.spec_source}.{name}", required=False, allow_null=True)
            for name, schema in settings_schemas()["EnvironmentSpec"]["properties"].items()
        }
        return {**super().get_fields(), **spec}


class EnvironmentSerializer(WithSpec):
    """An environment with its newest revision."""

    spec_source = "current.spec"

    id = serializers.IntegerField(read_only=True)
    name = name_field()
    project = id_field(
        Project.objects.all(), required=False, allow_null=True, help_text="The dataset's, unless set."
    )
    revision = serializers.IntegerField(source="current.number", read_only=True)
    dataset = _dataset_field("dataset", help_text="Required, unless the provider has tasks of its own.")
    eval_dataset = _dataset_field("eval_dataset")
    secrets = _secrets_field()
    secret_names = serializers.ListField(child=serializers.CharField(), read_only=True)
    created_by = serializers.IntegerField(source="created_by_id", read_only=True, allow_null=True)
    created_at = serializers.DateTimeField(read_only=True)


class RevisionSerializer(WithSpec):
    """An environment as it was at one time."""

    number = serializers.IntegerField()
    dataset = serializers.IntegerField(source="dataset_id", allow_null=True)
    eval_dataset = serializers.IntegerField(source="eval_dataset_id", allow_null=True)
    created_by = serializers.IntegerField(source="created_by_id", allow_null=True)
    created_at = serializers.DateTimeField()


class NewConnectionTestSerializer(WithSpec):
    """With `environment`, the other fields change it for this test alone, as a PATCH would."""

    spec_source = "current.spec"

    environment = id_field(Environment.objects.all(), required=False, allow_null=True)
    name = serializers.CharField(max_length=MAX_NAME_LENGTH, required=False)
    dataset = _dataset_field("dataset")
    eval_dataset = _dataset_field("eval_dataset")
    secrets = _secrets_field()


class ConnectionTestSerializer(serializers.ModelSerializer[ConnectionTest]):
    notices = serializers.ListField(child=serializers.CharField())
    result = json_field(
        {
            "type": "object",
            "properties": {
                "check": {"type": "string", "description": "What the provider found."},
                "tasks": {"type": "integer"},
                "held_out_tasks": {"type": "integer"},
                "first_prompt": {"type": "array", "items": {"type": "object"}},
            },
        },
        help_text="Empty until it has succeeded.",
    )

    class Meta:
        model = ConnectionTest
        fields = ["id", "name", "project", "environment", "notices", "result", *JOB_FIELDS]
