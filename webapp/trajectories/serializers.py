from typing import Any

from drf_spectacular.utils import extend_schema_field
from rest_framework import serializers

from rollouts import types
from rollouts.image_tokens import image_spans, plain_ids
from webapp.api.serializers import json_field
from webapp.trajectories.models import Group, Rollout
from webapp.trajectories.stored_calls import calls_of

MESSAGES = {"type": "array", "items": {"type": "object"}}
ROLLOUTS = Rollout.objects.select_related("group__evaluation", "group__environment__revision").defer(
    "group__evaluation__metrics", "group__environment__revision__spec"
)
ONLY_IN_DETAIL = ["completion", "error", "scores", "messages", "info", "crashes"]


def _per_token(kind: str, meaning: str) -> serializers.JSONField:
    return json_field({"type": "array", "items": {"type": kind}}, help_text=meaning)


class CallSerializer(serializers.Serializer[Any]):
    """One generation, exactly as it was sampled."""

    prompt_ids = serializers.SerializerMethodField(help_text="The whole prompt.")
    image_spans = serializers.SerializerMethodField(help_text="Where the prompt has each image's tokens.")
    output_ids = _per_token("integer", "The sampled tokens.")
    logprobs = _per_token("number", "The sampler's, for each sampled token.")
    versions = _per_token("integer", "The policy version that sampled each token.")
    trained = serializers.BooleanField(help_text="False if it is kept out of the loss, or is held out.")
    finish_reason = serializers.CharField(help_text="`stop` or `length`.")
    parent = serializers.IntegerField(  # type: ignore[assignment]
        allow_null=True, help_text="The index of the call that this one continues."
    )
    reward = serializers.FloatField(allow_null=True, help_text="The turn's own, if it has one.")
    advantage = serializers.FloatField(
        allow_null=True, help_text="Under `credit: turn`. Otherwise it is the rollout's."
    )

    def get_prompt_ids(self, call: types.Call) -> list[int]:
        return plain_ids(call.prompt_ids)

    def get_image_spans(self, call: types.Call) -> list[dict[str, Any]]:
        return [span._asdict() for span in image_spans(call.prompt_ids)]


class RolloutSerializer(serializers.ModelSerializer[Rollout]):
    environment = serializers.IntegerField(source="group.environment.revision.environment_id")
    environment_name = serializers.CharField(
        source="group.environment.name", help_text="As the run's metrics name it."
    )
    task = serializers.IntegerField(source="group.task", help_text="The row's index in its dataset.")
    step = serializers.IntegerField(
        source="group.step", allow_null=True, help_text="The step that consumed it."
    )
    eval_step = serializers.IntegerField(
        source="group.evaluation.step", allow_null=True, help_text="The step of its evaluation."
    )
    group_status = serializers.CharField(
        source="group.status",
        help_text="`finished` (not yet consumed), `trained`, `flat`, `replaced`, `dropped` or `evaluated`.",
    )

    class Meta:
        model = Rollout
        fields = [
            *("id", "run", "group", "index", "environment", "environment_name", "task", "step", "eval_step"),
            *("group_status", "reward", "advantage", "stop_reason", "output_tokens", "seconds", "retries"),
            "tools",
        ]


class RolloutTextSerializer(RolloutSerializer):
    scores = json_field({"type": "object"}, help_text="By component: `value`, `error`, `notes`, `metrics`.")
    messages = json_field(MESSAGES, help_text="The conversation as the provider ended it.")
    info = json_field({"type": "object"}, help_text="What the provider passed on to rewards.")
    crashes = json_field({"type": "object"}, help_text="Of its agent, verifier or tools: a message by cause.")

    class Meta(RolloutSerializer.Meta):
        fields = [*RolloutSerializer.Meta.fields, *ONLY_IN_DETAIL]


class RolloutDetailSerializer(RolloutTextSerializer):
    calls = serializers.SerializerMethodField()

    class Meta(RolloutSerializer.Meta):
        fields = [*RolloutTextSerializer.Meta.fields, "calls"]

    @extend_schema_field(CallSerializer(many=True))
    def get_calls(self, rollout: Rollout) -> Any:
        return CallSerializer(calls_of(rollout), many=True).data


class GroupSerializer(serializers.ModelSerializer[Group]):
    position = serializers.IntegerField(
        source="environment.position", allow_null=True, help_text="Its environment's place in the run."
    )
    eval_step = serializers.IntegerField(source="evaluation.step", allow_null=True)
    status = serializers.CharField()
    size = serializers.IntegerField(allow_null=True, help_text="Its rollouts. Null until it is played.")
    reward_mean = serializers.FloatField(allow_null=True)
    reward_min = serializers.FloatField(allow_null=True)
    reward_max = serializers.FloatField(allow_null=True)

    class Meta:
        model = Group
        fields = [
            *("id", "run", "position", "task", "step", "eval_step", "status", "version", "size"),
            *("reward_mean", "reward_min", "reward_max"),
        ]


class GroupDetailSerializer(GroupSerializer):
    rollouts = RolloutTextSerializer(many=True)

    class Meta(GroupSerializer.Meta):
        fields = [*GroupSerializer.Meta.fields, "rollouts"]


class TokenViewSerializer(serializers.Serializer[Any]):
    id = serializers.IntegerField()
    text = serializers.CharField(help_text="Empty if it only begins a character. `[ID]` if it is not known.")
    mask = serializers.CharField(help_text="`prompt`, `trained`, `pending` or `untrained`.")
    call = serializers.IntegerField(help_text="The index of the call that added it.")
    logprob = serializers.FloatField(allow_null=True)
    version = serializers.IntegerField(allow_null=True)
    alternatives = json_field(MESSAGES, help_text="The likeliest tokens, where the loss recorded them.")
    image = serializers.CharField(allow_null=True, help_text="The hash of the image that it is a part of.")


class TraceTokensSerializer(serializers.Serializer[Any]):
    trace = serializers.IntegerField(help_text="From 1.")
    traces = serializers.IntegerField(help_text="How many the rollout has.")
    tokens = TokenViewSerializer(many=True)


class MatchesSerializer(serializers.Serializer[Any]):
    rollouts = serializers.IntegerField(help_text="How many were examined.")
    matches = serializers.IntegerField()
    share = serializers.FloatField(allow_null=True)
    advantage_mean = serializers.FloatField(allow_null=True, help_text="Of the matches.")
    reward_mean = serializers.FloatField(allow_null=True, help_text="Of the matches.")
    others_reward_mean = serializers.FloatField(allow_null=True, help_text="Of those that do not match.")


class CurvePointSerializer(MatchesSerializer):
    step = serializers.IntegerField()
    last_step = serializers.IntegerField(help_text="In a long run, a point spans several steps.")


class CurveSeriesSerializer(MatchesSerializer):
    first_step = serializers.IntegerField(allow_null=True, help_text="The first with a match.")
    points = CurvePointSerializer(many=True)


class SearchCurveSerializer(serializers.Serializer[Any]):
    examined = serializers.FloatField(help_text="The share of the groups that was read. Below 1, a sample.")
    deleted_through = serializers.IntegerField(
        allow_null=True, help_text="The last step whose training rollouts are deleted, and so not searched."
    )
    training = CurveSeriesSerializer()
    evaluation = CurveSeriesSerializer()
