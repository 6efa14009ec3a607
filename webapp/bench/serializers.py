from typing import Any

from rest_framework import serializers

from webapp.api.schema import settings_schemas
from webapp.api.serializers import JOB_FIELDS, Body, json_field, number_field
from webapp.bench.models import Rescore, RescoredGroup, Trial
from webapp.environments.models import Environment
from webapp.errors import MAX_NAME_LENGTH
from webapp.projects.api_base import id_field
from webapp.runs.models import Run


def _whole_number(**options: Any) -> serializers.IntegerField:
    return number_field(0, 2**31 - 1, required=False, **options)


class NewTrialSerializer(Body):
    environment = id_field(Environment.objects.all())
    rewards = json_field(
        settings_schemas()["EnvironmentSpec"]["properties"]["rewards"],
        required=False,
        help_text="In place of the environment's own. They are not saved.",
    )
    answer = serializers.CharField(
        required=False, allow_blank=True, trim_whitespace=False, help_text="A reply to `task`."
    )
    task = _whole_number(help_text="A row's index: 0 unless set.")
    run = id_field(
        Run.objects.all(), required=False, help_text="In place of `answer`: whose rollouts to score."
    )
    step = _whole_number(help_text="Whose first four groups are scored: the run's last, unless set.")
    probe = serializers.BooleanField(default=True, help_text="Whether the probes run too.")


class TrialSerializer(serializers.ModelSerializer[Trial]):
    result = json_field(
        {
            "type": "object",
            "properties": {"groups": {"type": "array", "items": {}}, "probes": {"type": "object"}},
        },
        help_text="`groups` and then `probes`, as each is ready.",
    )

    class Meta:
        model = Trial
        fields = ["id", "environment", "result", *JOB_FIELDS]


class NewRescoreSerializer(Body):
    run = id_field(Run.objects.all())
    environment = id_field(
        Environment.objects.all(), required=False, help_text="The run's first, unless set."
    )
    revision = _whole_number(
        help_text="The number of the revision whose rewards score. The newest, unless set."
    )
    first_step = _whole_number()
    last_step = _whole_number(help_text="The run's last, unless set.")


class RescoreSerializer(serializers.ModelSerializer[Rescore]):
    environment = serializers.IntegerField(source="revision.environment_id")
    revision = serializers.IntegerField(source="revision.number")

    class Meta:
        model = Rescore
        fields = [
            *(
                "id",
                "run",
                "environment",
                "revision",
                "first_step",
                "last_step",
                "groups_done",
                "groups_total",
            ),
            *JOB_FIELDS,
        ]


class RescoredStepSerializer(serializers.Serializer[Any]):
    step = serializers.IntegerField()
    held_out = serializers.BooleanField(help_text="True for the evaluation at that step.")
    before = serializers.FloatField(allow_null=True, help_text="The mean of the stored rewards.")
    after = serializers.FloatField(allow_null=True, help_text="The mean of the new ones.")


class RescoreSummarySerializer(serializers.Serializer[Any]):
    changes = serializers.DictField(child=serializers.IntegerField(), help_text="Groups by their `change`.")
    unranked = serializers.IntegerField(
        help_text="Groups without two scored rollouts, which `changes` leaves out."
    )
    deleted_until = serializers.IntegerField(
        allow_null=True, help_text="The last of its steps whose rollouts `keep_rollouts` has deleted."
    )
    failures = serializers.IntegerField(help_text="Rollouts that the new rewards failed on.")
    first_failure = serializers.CharField(allow_null=True)
    steps = RescoredStepSerializer(many=True)


class RescoredRolloutSerializer(serializers.Serializer[Any]):
    id = serializers.IntegerField()
    before = serializers.FloatField(allow_null=True)
    after = serializers.FloatField(allow_null=True)


class RescoredGroupSerializer(serializers.ModelSerializer[RescoredGroup]):
    rollouts = RescoredRolloutSerializer(many=True)
    error = serializers.CharField(help_text="The first failure of the new rewards.")

    class Meta:
        model = RescoredGroup
        fields = ["group", "step", "held_out", "change", "rollouts", "error"]


class NewForkSerializer(Body):
    name = serializers.CharField(max_length=MAX_NAME_LENGTH, required=False)
    config = json_field(
        {"type": "object"},
        default=dict,
        help_text="Changes to the parent's `RunConfig`. Each top-level setting that is given is replaced whole.",
    )
    revisions = serializers.ListField(
        child=serializers.IntegerField(allow_null=True),
        required=False,
        help_text="A revision's number for each of the parent's environments. The newest, where null or unset.",
    )

    def validate_config(self, config: Any) -> dict[str, Any]:
        if not isinstance(config, dict):
            raise serializers.ValidationError("This should be a mapping of settings.")
        if "model" in config:
            raise serializers.ValidationError("A fork's model is its checkpoint, so leave `model` out.")
        return config


class RelativeSerializer(serializers.Serializer[Any]):
    run = serializers.IntegerField()
    name = serializers.CharField()
    status = serializers.CharField()
    checkpoint = serializers.IntegerField(help_text="Where the younger of the two was forked.")
    step = serializers.IntegerField(help_text="That checkpoint's.")
    revision = serializers.IntegerField(help_text="Of its first environment.")


class LineageSerializer(serializers.Serializer[Any]):
    ancestors = RelativeSerializer(many=True, help_text="The parent first; at most 20.")
    forks = RelativeSerializer(many=True, help_text="The newest first; at most 100.")
