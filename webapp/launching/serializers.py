from typing import Any, get_args

from rest_framework import serializers

from trainer.preflight.report import TITLES, Verdict
from webapp.api.schema import reference
from webapp.api.serializers import JOB_FIELDS, Body, json_field
from webapp.launching.models import Preflight, PreflightEnvironment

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
