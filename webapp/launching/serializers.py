from typing import Any, get_args

from rest_framework import serializers

from trainer.config.run import MAX_TOKENS
from trainer.preflight.report import TITLES, Verdict
from webapp.api.schema import reference
from webapp.api.serializers import JOB_FIELDS, Body, json_field, number_field
from webapp.launching.models import Preflight, PreflightEnvironment
from webapp.runs.serializers import LaunchSerializer

LAUNCH_BODY = {
    "type": "object",
    "description": "A body for `POST runs/`, with only what differs from the defaults.",
}


class PresetSerializer(serializers.Serializer[Any]):
    name = serializers.CharField()
    title = serializers.CharField()
    purpose = serializers.CharField()
    basis = serializers.CharField(help_text="What its values rest on.")
    config = json_field(reference("RunConfig"))


class PresetPageSerializer(serializers.Serializer[Any]):
    results = PresetSerializer(many=True)
    next = serializers.URLField(allow_null=True)


class RunFileSerializer(Body):
    yaml = serializers.CharField(trim_whitespace=False, help_text="The text of a run file.")


class ReadRunFileSerializer(serializers.Serializer[Any]):
    launch = json_field(LAUNCH_BODY)
    notices = serializers.ListField(child=serializers.CharField(), help_text="What was left out.")


class NewMemoryPlanSerializer(LaunchSerializer):
    name = serializers.CharField(
        required=False, help_text="Ignored, so that the body of `POST runs/` can be sent."
    )
    prompt_tokens = number_field(
        1, MAX_TOKENS, required=False, help_text="A prompt's length. 512, unless set."
    )
    gpu_memory_bytes = number_field(
        2**20,
        2**50,
        required=False,
        help_text="Plan for one GPU of this size, in place of the workers' devices.",
    )


class MemoryPartSerializer(serializers.Serializer[Any]):
    name = serializers.CharField()
    bytes = serializers.IntegerField()


class MemoryLoadSerializer(serializers.Serializer[Any]):
    title = serializers.CharField(help_text="The processes that share one device.")
    bytes = serializers.IntegerField()
    fits = serializers.BooleanField()
    parts = MemoryPartSerializer(many=True)


class MemoryRemedySerializer(serializers.Serializer[Any]):
    settings = json_field({"type": "object"}, help_text="Values by their settings' dotted names.")
    text = serializers.CharField()
    planned_bytes = serializers.IntegerField(help_text="With these settings.")


class MemoryPlanSerializer(serializers.Serializer[Any]):
    device = serializers.CharField(help_text="`cpu` or `cuda`.")
    device_name = serializers.CharField()
    available_bytes = serializers.IntegerField()
    planned_bytes = serializers.IntegerField(help_text="The peak of the fullest device.")
    fits = serializers.BooleanField()
    weights_fit = serializers.BooleanField(help_text="The weights alone, with gradients and optimizer state.")
    summary = serializers.CharField()
    parameters = serializers.IntegerField()
    engine = serializers.CharField(help_text="`torch` or `vllm`.")
    precision = serializers.CharField()
    base_weights = serializers.CharField(help_text="The format of the policy's own weights.")
    prompt_tokens = serializers.IntegerField(help_text="The length that is assumed.")
    trace_tokens = serializers.IntegerField(help_text="The longest sequence that is assumed.")
    loads = MemoryLoadSerializer(many=True)
    remedies = MemoryRemedySerializer(
        many=True, help_text="Where it does not fit, alternatives that each would."
    )


class MemoryPlanningSerializer(serializers.Serializer[Any]):
    phase = serializers.CharField(
        allow_blank=True, help_text="What it waits for. Empty once the plans are there."
    )
    plans = MemoryPlanSerializer(
        many=True, help_text="One for each kind of device that the run could be given."
    )


class PreflightFindingSerializer(serializers.Serializer[Any]):
    verdict = serializers.CharField(help_text="`warning` or `failed`.")
    problem = serializers.CharField()
    advice = serializers.CharField(help_text="What to change.")
    detail = serializers.CharField(help_text="A traceback or a program's output, or nothing.")


class PreflightCheckSerializer(serializers.Serializer[Any]):
    name = serializers.CharField(help_text=f"One of {', '.join(TITLES)}.")
    verdict = serializers.CharField(help_text=f"One of {', '.join(get_args(Verdict))}.")
    summary = serializers.CharField()
    findings = PreflightFindingSerializer(many=True)
    figures = json_field({"type": "object"}, help_text="What was measured.")


class PreflightEnvironmentSerializer(serializers.ModelSerializer[PreflightEnvironment]):
    environment = serializers.IntegerField(source="revision.environment_id")
    revision = serializers.IntegerField(source="revision.number")

    class Meta:
        model = PreflightEnvironment
        fields = ["environment", "revision", "weight"]


class PreflightSerializer(serializers.ModelSerializer[Preflight]):
    environments = PreflightEnvironmentSerializer(many=True)
    config = json_field(reference("RunConfig"))
    verdict = serializers.CharField(
        allow_null=True,
        help_text="`passed`, `warning` or `failed`. Null until it ends, and if it was stopped.",
    )
    checks = PreflightCheckSerializer(many=True)
    not_checked = serializers.ListField(child=serializers.CharField())
    notices = serializers.ListField(child=serializers.CharField())

    class Meta:
        model = Preflight
        fields = [
            *("id", "name", "project", "environments", "config", "priority", "worker"),
            *("verdict", "checks", "not_checked", "notices", "run", *JOB_FIELDS),
        ]
