from typing import Any, get_args

from rest_framework import serializers

from trainer.config.run import MAX_TOKENS
from trainer.preflight.report import TITLES, Verdict
from webapp.api.schema import reference
from webapp.api.serializers import JOB_FIELDS, Body, json_field, number_field
from webapp.errors import MAX_NAME_LENGTH
from webapp.launching.models import Preflight, PreflightEnvironment, Sweep, SweepMember
from webapp.launching.sweep_results import HELD_OUT, METRICS
from webapp.launching.sweeps import statuses_of
from webapp.run_files.grids import MAX_RUNS
from webapp.runs.serializers import LaunchSerializer

LAUNCH_BODY = {
    "type": "object",
    "description": "A body for `POST runs/`, or with a `grid` for `POST sweeps/`, without the defaults.",
}
GRID = {"type": "object", "additionalProperties": {"type": "array", "items": {}, "minItems": 1}}
GRID_HELP = f"Lists of values by settings' dotted names, `seed` among them. At most {MAX_RUNS} combinations."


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
    image_tokens = number_field(
        0,
        MAX_TOKENS,
        required=False,
        help_text="How many of those are images. All with `processor_kwargs` or `train_vision_encoder`, else none.",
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


class NewSweepSerializer(LaunchSerializer):
    grid = json_field(GRID, help_text=GRID_HELP)


class NewRunFileSerializer(LaunchSerializer):
    grid = json_field(GRID, required=False, help_text="That of a sweep.")


class SweepMemberSerializer(serializers.ModelSerializer[SweepMember]):
    id = serializers.IntegerField(source="run_id", help_text="The run's.")
    name = serializers.CharField(source="run.name")
    status = serializers.CharField(source="run.status")
    settings = json_field({"type": "object"}, help_text="Its value of each setting of the grid.")

    class Meta:
        model = SweepMember
        fields = ["id", "name", "status", "variant", "settings"]


class SweepSerializer(serializers.ModelSerializer[Sweep]):
    config = json_field({"type": "object"}, help_text="The settings that its runs share, as they were given.")
    grid = json_field(GRID)
    runs = SweepMemberSerializer(source="members", many=True)
    statuses = serializers.SerializerMethodField(help_text="How many of its runs have each status.")

    class Meta:
        model = Sweep
        fields = ["id", "name", "project", "config", "grid", "runs", "statuses", "created_by", "created_at"]

    def get_statuses(self, sweep: Sweep) -> dict[str, int]:
        return statuses_of(sweep)


class SweepChangeSerializer(Body):
    name = serializers.CharField(max_length=MAX_NAME_LENGTH, required=False)


class SpreadSerializer(serializers.Serializer[Any]):
    mean = serializers.FloatField()
    std = serializers.FloatField(
        allow_null=True, help_text="The sample's standard deviation. Null for one run."
    )
    count = serializers.IntegerField(help_text="Runs that have a value.")


class VariantSerializer(serializers.Serializer[Any]):
    variant = serializers.IntegerField(source="number")
    name = serializers.CharField()
    settings = json_field({"type": "object"}, help_text="Its values of the grid, less the seed.")
    runs = serializers.ListField(child=serializers.IntegerField())
    counted = serializers.ListField(
        child=serializers.IntegerField(), help_text="Its runs that succeeded, or until one has, all of them."
    )
    final = serializers.BooleanField(help_text="All its runs have ended, and some succeeded.")
    held_out = SpreadSerializer(allow_null=True, help_text="Of each run's last held-out reward.")
    best_held_out = SpreadSerializer(allow_null=True, help_text="Of each run's best.")
    reward = SpreadSerializer(allow_null=True, help_text="Of each run's last training reward.")


class SweepResultsSerializer(serializers.Serializer[Any]):
    variants = VariantSerializer(many=True)


class SweepCurvesQuerySerializer(serializers.Serializer[Any]):
    metric = serializers.ChoiceField(list(METRICS), default=HELD_OUT)


class VariantCurveSerializer(serializers.Serializer[Any]):
    variant = serializers.IntegerField()
    name = serializers.CharField()
    steps = serializers.ListField(child=serializers.IntegerField())
    mean = serializers.ListField(child=serializers.FloatField())
    std = serializers.ListField(child=serializers.FloatField(allow_null=True))
    count = serializers.ListField(
        child=serializers.IntegerField(), help_text="Runs with a value at each step."
    )


class SweepCurvesSerializer(serializers.Serializer[Any]):
    metric = serializers.CharField()
    variants = VariantCurveSerializer(many=True)
