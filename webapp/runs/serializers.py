from typing import Any

from drf_spectacular.extensions import OpenApiSerializerExtension
from rest_framework import serializers

from webapp.accounts.models import Project
from webapp.api.schema import reference, step_schema
from webapp.api.serializers import JOB_FIELDS, Body, json_field, name_field
from webapp.environments.models import Environment
from webapp.projects.api_base import id_field
from webapp.records import LABEL_FIELDS
from webapp.run_files.run_file import MAX_ENVIRONMENTS
from webapp.runs.listing import RESULTS
from webapp.runs.mixing import MixedEnvironment, MixEntry, mix_of
from webapp.runs.models import Change, Checkpoint, Evaluation, Event, Export, Part, Run, RunEnvironment, Step

CONFIG = {"anyOf": [reference("RunConfig"), reference("EvaluationConfig")]}


class LaunchSerializer(Body):
    name = name_field()
    kind = serializers.ChoiceField(Run.Kind.choices, default=Run.Kind.TRAINING.value)
    environment = id_field(
        Environment.objects.all(), required=False, help_text="The run pins its newest revision."
    )
    environments = json_field(
        {"type": "array", "items": MixedEnvironment.model_json_schema(), "minItems": 1},
        required=False,
        help_text="A mix by weight, in place of `environment`.",
    )
    config = json_field(
        CONFIG, default=dict, help_text="`RunConfig`, or `EvaluationConfig` for an evaluation."
    )
    checkpoint = id_field(
        Checkpoint.objects.all(),
        required=False,
        allow_null=True,
        help_text="What an evaluation scores, in place of `config.model`.",
    )
    priority = serializers.IntegerField(default=0, help_text="From -1000 to 1000. Higher starts sooner.")
    project = id_field(
        Project.objects.all(), required=False, allow_null=True, help_text="Always the environment's."
    )

    def validate(self, body: dict[str, Any]) -> dict[str, Any]:
        if "environment" in body and "environments" in body:
            raise serializers.ValidationError({"environments": "Give environment or environments, not both."})
        if "environments" in body:
            body["mix"] = mix_of(body.pop("environments"))
        elif "environment" in body:
            body["mix"] = [MixEntry(body.pop("environment"))]
        else:
            raise serializers.ValidationError({"environment": "This is required, or else environments."})
        if (project := body.pop("project", None)) and project.pk != body["mix"][0].environment.project_id:
            raise serializers.ValidationError({"project": "The environment belongs to another project."})
        if body["kind"] == Run.Kind.TRAINING and body.pop("checkpoint", None):
            problem = "Only an evaluation takes one. To train on from it, give its path as config.model."
            raise serializers.ValidationError({"checkpoint": problem})
        return body


class PrioritySerializer(Body):
    priority = serializers.IntegerField(help_text="From -1000 to 1000. Higher starts sooner.")


class ResumeSerializer(Body):
    config = json_field(
        {"type": "object"},
        required=False,
        allow_null=True,
        help_text="Changes to its `RunConfig`, merged key by key.",
    )
    revisions = serializers.ListField(
        child=serializers.IntegerField(allow_null=True),
        required=False,
        allow_null=True,
        max_length=MAX_ENVIRONMENTS,
        help_text="A revision's number for each of its environments, or null for the newest. Unset, they stay.",
    )


class ChangeSerializer(serializers.ModelSerializer[Change]):
    settings = json_field(
        {"type": "object"}, help_text="Each one's `old` and `new` value, by its dotted name."
    )
    revisions = json_field(
        {"type": "array", "items": {"type": "object"}},
        help_text="For each `environment` (an id) and its `name`: the `old` and `new` number.",
    )

    class Meta:
        model = Change
        fields = ["id", "step", "attempt", "settings", "revisions", "created_by", "created_at"]


class PartSerializer(serializers.ModelSerializer[Part]):
    devices = serializers.ListField(child=serializers.CharField())

    class Meta:
        model = Part
        fields = [
            *("id", "role", "number", "run_attempt", "worker", "devices", "version"),
            *(name for name in JOB_FIELDS if name != "created_by"),
        ]


class RunEnvironmentSerializer(serializers.ModelSerializer[RunEnvironment]):
    environment = serializers.IntegerField(source="revision.environment_id")
    revision = serializers.IntegerField(source="revision.number")

    class Meta:
        model = RunEnvironment
        fields = ["environment", "revision", "name", "weight", "dataset", "eval_dataset"]


class RunSerializer(serializers.ModelSerializer[Run]):
    environment = serializers.IntegerField(source="first.revision.environment_id", help_text="The first.")
    revision = serializers.IntegerField(source="first.revision.number", help_text="The first's.")
    environments = RunEnvironmentSerializer(many=True)
    config = json_field(CONFIG, help_text="The settings, with every default filled in.")
    notices = serializers.ListField(child=serializers.CharField())
    requested = serializers.CharField(
        allow_blank=True, help_text="`paused`, `stopped`, `failed` or `queued` while it winds down."
    )
    last_held_out_reward = serializers.FloatField(allow_null=True, help_text="Of its latest evaluation.")
    last_held_out_step = serializers.IntegerField(allow_null=True)
    best_held_out_reward = serializers.FloatField(
        allow_null=True, help_text="Among the evaluations since its rewards last changed. Step 0 counts."
    )
    best_held_out_step = serializers.IntegerField(allow_null=True)

    class Meta:
        model = Run
        fields = [
            *(
                "id",
                "name",
                "kind",
                "project",
                "environment",
                "revision",
                "environments",
                "checkpoint",
                "config",
            ),
            *("priority", "queue_position", "worker"),
            *("step", "total_steps", "requested", "notices", "attempt", "restarts", "last_seq", *JOB_FIELDS),
            *("why_not_resumable", *RESULTS, *LABEL_FIELDS),
        ]

    def to_representation(self, run: Run) -> dict[str, Any]:
        if not RESULTS.keys() <= vars(run).keys():  # A service gave it, and not a list's query.
            vars(run).update(Run._base_manager.filter(pk=run.pk).values(**RESULTS).get())
        return super().to_representation(run)


class StepSerializer(serializers.Serializer[Step]):
    def to_representation(self, step: Step) -> dict[str, Any]:
        return step.summary()


class StepSchema(OpenApiSerializerExtension):
    target_class = StepSerializer

    def map_serializer(self, auto_schema: Any, direction: Any) -> dict[str, Any]:
        return step_schema()


class EvalSerializer(serializers.ModelSerializer[Evaluation]):
    """Held-out results of one version. Further keys hold its other metrics, such as pass@k and `environments`."""

    class Meta:
        model = Evaluation
        fields = ["step", "tasks", "reward_mean", "reward_low", "reward_high"]

    def to_representation(self, evaluation: Evaluation) -> dict[str, Any]:
        return evaluation.summary()


class EventSerializer(serializers.ModelSerializer[Event]):
    """An event as the websocket sends it. Its type decides its further keys."""

    class Meta:
        model = Event
        fields = ["seq", "type"]

    def to_representation(self, event: Event) -> dict[str, Any]:
        return event.message()


class CheckpointSerializer(serializers.ModelSerializer[Checkpoint]):
    path = serializers.CharField(help_text="A folder on the server that `from_pretrained` loads.")
    reward_mean = serializers.FloatField(allow_null=True, help_text="The held-out reward at its step.")

    class Meta:
        model = Checkpoint
        fields = [
            *("id", "run", "step", "reward_mean", "path", "size_bytes", "pinned", "created_at"),
            *("name", *LABEL_FIELDS),
        ]


class NewExportSerializer(Body):
    format = serializers.ChoiceField(
        Export.Format.choices,
        default=Export.Format.MERGED.value,
        help_text="The whole model, or a LoRA adapter on the original base.",
    )
    dtype = serializers.ChoiceField(
        Export.Dtype.choices,
        default=Export.Dtype.FLOAT32.value,
        help_text="16 bits halve the size, but can round a small update away. The gap is measured.",
    )
    hub_repository = serializers.CharField(
        max_length=200,
        default="",
        allow_blank=True,
        help_text="`owner/name`, to push it there with the worker's `HF_TOKEN`. It replaces any model there.",
    )
    hub_visibility = serializers.ChoiceField(
        Export.Visibility.choices,
        default=Export.Visibility.PRIVATE.value,
        help_text="Of that repository. The model card shows the run's name and settings.",
    )


class ExportSerializer(serializers.ModelSerializer[Export]):
    class Meta:
        model = Export
        fields = [
            *("id", "checkpoint", "format", "dtype", "size_bytes", "logprob_gap", "base_gap", "outdated"),
            *("hub_repository", "hub_visibility", "hub_url", *JOB_FIELDS, "name", *LABEL_FIELDS),
        ]
