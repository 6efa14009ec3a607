from typing import Any

from rest_framework import serializers

from webapp.api.serializers import Body, number_field
from webapp.errors import MAX_NAME_LENGTH
from webapp.housekeeping.kinds import MAX_CHOSEN
from webapp.records import MAX_NOTES_LENGTH, MAX_TAG_LENGTH, MAX_TAGS


def tags_field(**options: Any) -> serializers.ListField:
    tag = serializers.CharField(max_length=MAX_TAG_LENGTH)
    return serializers.ListField(child=tag, max_length=MAX_TAGS, required=False, **options)


def ids_field(**options: Any) -> serializers.ListField:
    options.setdefault("required", False)
    return serializers.ListField(child=number_field(0, 2**63 - 1), max_length=MAX_CHOSEN, **options)


class SharedLabels(Body):
    tags = tags_field(help_text="In place of those that it has. A tag has no comma.")
    add_tags = tags_field()
    remove_tags = tags_field()
    notes = serializers.CharField(
        max_length=MAX_NOTES_LENGTH, required=False, allow_blank=True, trim_whitespace=False
    )
    archived = serializers.BooleanField(required=False, help_text="Pages leave it out of their lists.")


class LabelsSerializer(SharedLabels):
    name = serializers.CharField(
        max_length=MAX_NAME_LENGTH,
        required=False,
        allow_blank=True,
        help_text="Only a checkpoint or an export may have none.",
    )


class Chosen(Body):
    runs = ids_field()
    environments = ids_field()
    datasets = ids_field()
    checkpoints = ids_field()
    exports = ids_field()


class BulkEditSerializer(Chosen, SharedLabels):
    pass


class BulkDeleteSerializer(Chosen):
    projects = ids_field()
    dry_run = serializers.BooleanField(default=False)
    with_dependants = serializers.BooleanField(
        default=False, help_text="Also the runs and environments that depend on these, and theirs."
    )


class ReferenceSerializer(serializers.Serializer[Any]):
    kind = serializers.CharField(source="_meta.model_name")
    id = serializers.IntegerField(source="pk")
    name = serializers.CharField(source="*")


class ObstacleSerializer(serializers.Serializer[Any]):
    text = serializers.CharField()
    record = ReferenceSerializer(allow_null=True)


class PlanSerializer(serializers.Serializer[Any]):
    records = ReferenceSerializer(many=True, help_text="Those that were named, and those that were added.")
    counts = serializers.DictField(child=serializers.IntegerField(), help_text="All that goes, by kind.")
    size_bytes = serializers.IntegerField(help_text="Of the checkpoints and exports among it.")
    warnings = serializers.ListField(child=serializers.CharField())
    obstacles = ObstacleSerializer(many=True, help_text="While there is one, nothing can be deleted.")


class UsageSerializer(serializers.Serializer[Any]):
    id = serializers.IntegerField(source="record.pk")
    name = serializers.CharField(source="record.name")
    size_bytes = serializers.IntegerField()
    parts = serializers.DictField(child=serializers.IntegerField())


class StorageQuerySerializer(serializers.Serializer[Any]):
    project = number_field(0, 2**63 - 1, default=None, help_text="Unset, all of yours.")


class StorageSerializer(serializers.Serializer[Any]):
    parts = serializers.DictField(
        child=serializers.IntegerField(), help_text="Bytes. Those of rollouts and datasets are estimates."
    )
    runs = UsageSerializer(many=True, help_text="Largest first.")
    datasets = UsageSerializer(many=True, help_text="Largest first.")
    being_freed = serializers.IntegerField(help_text="Deleted records that still have rows or files.")
    disk_bytes = serializers.IntegerField(help_text="Of the disk that holds COPPICE_HOME.")
    free_bytes = serializers.IntegerField()


class FreeSerializer(Body):
    runs = ids_field(required=True)
    optimizer_state = serializers.BooleanField(default=False, help_text="The runs can then not be resumed.")
    old_checkpoints = serializers.BooleanField(
        default=False, help_text="All but the last, the best, and those that are pinned, labelled or in use."
    )
    exports = serializers.BooleanField(default=False)
    dry_run = serializers.BooleanField(default=False)


class FreedSerializer(serializers.Serializer[Any]):
    size_bytes = serializers.IntegerField()
    unresumable = ReferenceSerializer(many=True, help_text="The runs that can then no longer be resumed.")
    skipped = ReferenceSerializer(many=True, help_text="They have not ended, so they keep everything.")
