from typing import Any

from drf_spectacular.utils import extend_schema_field
from rest_framework import serializers

from rollouts.engines.base import Sampling
from webapp.accounts.models import Project
from webapp.api.schema import settings_schemas
from webapp.api.serializers import JOB_FIELDS, Body, json_field, name_field, number_field
from webapp.environments.duplicates import Duplicates
from webapp.environments.models import (
    ConnectionTest,
    Dataset,
    Environment,
    FileArchive,
    HubImport,
    PromptPreview,
    Task,
)
from webapp.errors import MAX_NAME_LENGTH
from webapp.projects.api_base import id_field
from webapp.records import LABEL_FIELDS
from webapp.tables import MAX_ROWS
from webapp.tables.table import MAX_COLUMNS

LISTED_MATCHES = 100
INTEGER = {"type": "integer"}


def _object(**properties: Any) -> dict[str, Any]:
    return {"type": "object", "properties": properties}


def _array(items: dict[str, Any]) -> dict[str, Any]:
    return {"type": "array", "items": items}


class UploadSerializer(Body):
    name = name_field()
    file = serializers.FileField(
        allow_empty_file=True,
        help_text="CSV, TSV, JSONL, JSON, Parquet or Excel, or a zip archive of one with the images that it names.",
    )
    images = serializers.FileField(required=False, help_text="A zip archive of the images that `file` names.")
    sheet = serializers.CharField(
        required=False,
        allow_blank=True,
        help_text="Of a workbook with several, or the table of an archive with several.",
    )
    reuse = serializers.BooleanField(
        default=None,
        allow_null=True,
        help_text="Whether to answer with the project's dataset of the same file, if it has one. "
        "Unless set, only if that has this name too.",
    )
    project = id_field(Project.objects.all(), required=False, allow_null=True)


class DatasetSerializer(serializers.ModelSerializer[Dataset]):
    columns = serializers.ListField(child=serializers.CharField())
    image_columns = serializers.ListField(child=serializers.CharField(), help_text="Those with images.")

    class Meta:
        model = Dataset
        fields = [
            "id",
            "name",
            "project",
            "row_count",
            "columns",
            "image_columns",
            "discovered",
            "origin",
            "held_out",
            "created_by",
            "created_at",
            *LABEL_FIELDS,
        ]


class UploadedSerializer(DatasetSerializer):
    reused = serializers.BooleanField(help_text="True if the project had it already, and nothing was stored.")

    class Meta(DatasetSerializer.Meta):
        fields = [*DatasetSerializer.Meta.fields, "reused"]


class ArchiveUploadSerializer(Body):
    file = serializers.FileField(help_text="A zip archive of plain files.")
    project = id_field(Project.objects.all(), required=False, allow_null=True)


class FileArchiveSerializer(serializers.ModelSerializer[FileArchive]):
    files = json_field(_array(_object(name={"type": "string"}, size=INTEGER)))

    class Meta:
        model = FileArchive
        fields = ["id", "project", "digest", "size", "files", "created_by", "created_at"]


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
    tags = serializers.ListField(child=serializers.CharField(), required=False)
    notes = serializers.CharField(required=False, allow_blank=True, trim_whitespace=False)
    archived = serializers.BooleanField(required=False, help_text="Pages leave it out of their lists.")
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
        _object(
            check={"type": "string", "description": "What the provider found."},
            tasks=INTEGER,
            held_out_tasks=INTEGER,
            first_prompt=_array({"type": "object"}),
        ),
        help_text="Empty until it has succeeded.",
    )

    class Meta:
        model = ConnectionTest
        fields = ["id", "name", "project", "environment", "notices", "result", *JOB_FIELDS]


def _text(help_text: str) -> serializers.CharField:
    return serializers.CharField(max_length=200, required=False, allow_blank=True, help_text=help_text)


def _columns() -> serializers.ListField:
    return serializers.ListField(
        child=serializers.CharField(trim_whitespace=False),
        max_length=MAX_COLUMNS,
        default=list,
        help_text="Rows that agree in these are one task. Guessed from their names, unless set.",
    )


class NewHubImportSerializer(Body):
    repository = serializers.CharField(
        max_length=250, help_text="Its name on the hub, such as `openai/gsm8k`."
    )
    config = _text("Also called a subset. The default or only one, unless set.")
    split = _text("`train` or the only one, unless set.")
    revision = _text("A branch, tag or commit. `main`, unless set.")
    max_rows = number_field(
        1, MAX_ROWS, required=False, allow_null=True, help_text="Takes only the first rows."
    )
    name = _text("What to call it here.")
    project = id_field(Project.objects.all(), required=False, allow_null=True)


class HubImportSerializer(serializers.ModelSerializer[HubImport]):
    class Meta:
        model = HubImport
        fields = [
            *("id", "name", "project", "repository", "config", "split", "revision", "max_rows"),
            *("commit", "dataset", *JOB_FIELDS),
        ]


class ComparisonSerializer(Body):
    columns = _columns()
    other = id_field(
        Dataset.objects.all(),
        default=None,
        allow_null=True,
        help_text="With it, the rows that this other dataset has too. Without, those that repeat an earlier row.",
    )


class RepeatsQuerySerializer(ComparisonSerializer):
    offset = number_field(0, MAX_ROWS, default=0, help_text="How many matches to skip.")


class MatchSerializer(serializers.Serializer[Any]):
    """Rows that are one task. Each list has the indices of the first 100."""

    count = serializers.IntegerField()
    rows = serializers.ListField(child=serializers.IntegerField())
    other_count = serializers.IntegerField()
    other_rows = serializers.ListField(child=serializers.IntegerField())


class RepeatsSerializer(serializers.Serializer[Duplicates]):
    dataset = serializers.IntegerField(source="dataset.pk")
    other = serializers.IntegerField(source="other.pk", allow_null=True)
    columns = serializers.ListField(child=serializers.CharField())
    row_count = serializers.IntegerField(
        help_text="Rows that repeat an earlier one, or that `other` has too."
    )
    task_count = serializers.IntegerField(help_text="How many different tasks those are.")
    matches = serializers.SerializerMethodField(help_text=f"At most {LISTED_MATCHES} of those tasks.")

    @extend_schema_field(MatchSerializer(many=True))
    def get_matches(self, duplicates: Duplicates) -> Any:
        offset = self.context.get("offset", 0)
        return MatchSerializer(duplicates.matches(offset, offset + LISTED_MATCHES), many=True).data


class DataCheckSerializer(serializers.Serializer[Any]):
    training = RepeatsSerializer(allow_null=True)
    held_out = RepeatsSerializer(allow_null=True)
    overlap = RepeatsSerializer(allow_null=True)


class NewSplitSerializer(Body):
    size = serializers.FloatField(default=0.1, help_text="A share below 1, or a number of rows.")
    seed = number_field(0, 2**63 - 1, default=0, help_text="The same seed gives the same split.")
    columns = _columns()


class SplitSerializer(serializers.Serializer[Dataset]):
    id = serializers.IntegerField(help_text="The training dataset's.")
    training = DatasetSerializer(source="*")
    held_out = DatasetSerializer()


class PreviewSettingsSerializer(Body):
    model = serializers.CharField(max_length=500, help_text="A hub name, or a folder on the worker.")
    max_tokens = number_field(
        1, 1_000_000, default=Sampling().max_tokens, help_text="The room that a reply needs."
    )
    context_length = number_field(
        2, 10**9, required=False, allow_null=True, help_text="The model's own, unless set."
    )
    chat_template_kwargs = json_field(
        {"type": "object"},
        required=False,
        help_text='Variables for the chat template, such as `{"enable_thinking": false}`.',
        style={"widget": "json"},
    )
    processor_kwargs = json_field(
        {"type": "object"},
        required=False,
        help_text='For a vision model\'s images, such as `{"do_image_splitting": false}`.',
        style={"widget": "json"},
    )
    chat_template = serializers.CharField(
        required=False,
        allow_null=True,
        trim_whitespace=False,
        help_text="Jinja, in place of the model's own.",
        style={"widget": "text"},
    )
    tool_call_format = serializers.ChoiceField(
        ["auto", "generic"], required=False, help_text="`auto` is the model's own. `generic` asks for JSON."
    )


class NewPromptPreviewSerializer(PreviewSettingsSerializer):
    environment = id_field(Environment.objects.all())


LENGTHS = _object(
    rows=INTEGER,
    measured={**INTEGER, "description": "Below `rows` if time ran out. The counts are of these."},
    tokens={**_object(min=INTEGER, median=INTEGER, p95=INTEGER, max=INTEGER), "type": ["object", "null"]},
    histogram=_array(_object(**{"from": INTEGER, "to": INTEGER, "rows": INTEGER})),
    too_long={**INTEGER, "description": "Prompts that leave no room for one token."},
    too_long_rows=_array(INTEGER),
    cramped={**INTEGER, "description": "Other prompts that leave less than `max_tokens`."},
    failed={**INTEGER, "description": "Rows that cannot be rendered."},
    failures=_array(_object(task=INTEGER, error={"type": "string"})),
    examples=_array(
        _object(
            which={"type": "string"},
            task=INTEGER,
            tokens=INTEGER,
            text={"type": "string"},
            images=_array({"type": "string"}),
        )
    ),
) | {"type": ["object", "null"]}


class PromptPreviewSerializer(serializers.ModelSerializer[PromptPreview]):
    environment = serializers.IntegerField(source="revision.environment_id")
    revision = serializers.IntegerField(source="revision.number")
    chat_template_kwargs = json_field({"type": "object"})
    processor_kwargs = json_field({"type": "object"})
    result = json_field(
        _object(
            warnings=_array({"type": "string"}), context_length=INTEGER, training=LENGTHS, held_out=LENGTHS
        ),
        help_text="Empty until it has succeeded.",
    )

    class Meta:
        model = PromptPreview
        fields = [
            "id",
            "environment",
            "revision",
            "model",
            "chat_template",
            "chat_template_kwargs",
            "processor_kwargs",
            "tool_call_format",
            "max_tokens",
            "context_length",
            "result",
            *JOB_FIELDS,
        ]
