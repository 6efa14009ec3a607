import math
from typing import Any

from rest_framework import serializers

from webapp.api.paging import Paging
from webapp.api.serializers import JOB_FIELDS, Body, json_field, number_field
from webapp.curation.filtering import MAX_RATE, MIN_RATE
from webapp.curation.models import DemonstrationJob
from webapp.curation.pass_rates import ORDERS
from webapp.environments.models import Environment
from webapp.environments.serializers import DatasetSerializer
from webapp.errors import MAX_NAME_LENGTH
from webapp.projects.api_base import id_field
from webapp.tables import MAX_ROWS

Plain = serializers.Serializer[Any]
LARGEST = 2**31 - 1
MAX_SAMPLES = 64


def _finite(value: float) -> None:
    if not math.isfinite(value):
        raise serializers.ValidationError("A valid number is required.")


def _float(**options: Any) -> serializers.FloatField:
    return serializers.FloatField(validators=[_finite], **options)


def _name() -> serializers.CharField:
    meaning = "The dataset's. The environment's with “(demonstrations)”, unless set."
    return serializers.CharField(
        max_length=MAX_NAME_LENGTH, required=False, allow_blank=True, help_text=meaning
    )


class RatesQuery(Plain):
    position = number_field(0, 10_000, default=0, help_text="The environment's place in the run.")
    split = serializers.ChoiceField(
        ["training", "evaluation"],
        required=False,
        help_text="Training, unless the run samples only to evaluate.",
    )
    eval_step = number_field(
        0, LARGEST, required=False, help_text="The evaluation's step. The latest, unless set."
    )
    step_min = number_field(0, LARGEST, required=False, help_text="The first step of training that counts.")
    step_max = number_field(0, LARGEST, required=False, help_text="The last.")
    pass_threshold = _float(
        required=False, help_text="The reward that passes. The run's `eval.pass_threshold`, unless set."
    )


class RatesPageQuery(RatesQuery):
    order = serializers.ChoiceField(ORDERS, default="task")
    offset = number_field(0, LARGEST, default=0)
    page_size = number_field(1, Paging.max_page_size, default=Paging.page_size)


class TaskRateSerializer(Plain):
    task = serializers.IntegerField()
    pass_rate = serializers.FloatField(
        allow_null=True, help_text="Of its scored rollouts. Null if it has none."
    )
    passed = serializers.IntegerField()
    scored = serializers.IntegerField()
    unscored = serializers.IntegerField()
    reward_min = serializers.FloatField(allow_null=True)
    reward_max = serializers.FloatField(allow_null=True)


class BarSerializer(Plain):
    low = serializers.FloatField()
    high = serializers.FloatField()
    tasks = serializers.IntegerField()


class PassRatesSerializer(Plain):
    dataset = serializers.IntegerField(source="rates.dataset.pk")
    split = serializers.CharField(source="rates.split")
    eval_step = serializers.IntegerField(source="rates.eval_step", allow_null=True)
    pass_threshold = serializers.FloatField(source="rates.pass_threshold")
    counts = serializers.DictField(
        source="rates.counts",
        child=serializers.IntegerField(),
        help_text="Tasks that pass `never`, `sometimes` and `always`, and those that are `untried`.",
    )
    histogram = BarSerializer(
        source="rates.histogram",
        many=True,
        help_text="Exactly 0, ten bars that include their `high`, and exactly 1.",
    )
    passed_over = serializers.IntegerField(
        allow_null=True,
        help_text="How often the run's `revisit_flat_every` passed over a task. Null if it is off.",
    )
    results = TaskRateSerializer(many=True)
    next = serializers.URLField(allow_null=True)


class RangeSerializer(Body):
    min_rate = _float(
        min_value=0, max_value=1, default=MIN_RATE, help_text="Above 0 drops tasks that never pass."
    )
    max_rate = _float(
        min_value=0, max_value=1, default=MAX_RATE, help_text="Below 1 drops tasks that always pass."
    )
    untried = serializers.ChoiceField(
        ["keep", "drop"], default="keep", help_text="Tasks without a scored rollout have no rate."
    )
    revise = serializers.BooleanField(
        default=False, help_text="Also makes it the dataset of a new revision of the environment."
    )


class NewFilteredSerializer(RangeSerializer, RatesQuery):
    pass


class FilteredSerializer(Plain):
    dataset = DatasetSerializer()
    untried = serializers.IntegerField(help_text="How many of its rows have no pass rate.")
    revision = serializers.IntegerField(source="revision.number", allow_null=True)


class NewSavedSearchSerializer(Body):
    search = json_field(
        {"type": "object"},
        default=dict,
        help_text="The filters of `rollouts/`, such as `run`, `best` and `reward_min`.",
    )
    name = _name()
    held_out = serializers.BooleanField(default=False, help_text="Lets in the rollouts of held-out tasks.")

    def validate_search(self, search: Any) -> dict[str, str]:
        if not isinstance(search, dict) or any(isinstance(each, dict | list) for each in search.values()):
            raise serializers.ValidationError("Give an object with a plain value for each filter.")
        return {name: str(value) for name, value in search.items() if value is not None}


class SavedSearchSerializer(Plain):
    dataset = DatasetSerializer()
    rollouts = serializers.IntegerField(help_text="How many matches gave rows.")
    left_out = serializers.DictField(
        child=serializers.IntegerField(), help_text="The others, as `held_out`, `no_reply` or `no_tools`."
    )


class DemonstrationSettingsSerializer(Body):
    url = serializers.CharField(
        help_text="The base URL of an OpenAI-compatible server, which the worker calls."
    )
    model = serializers.CharField(help_text="The model to ask for.")
    api_key_secret = serializers.CharField(
        required=False,
        allow_null=True,
        help_text="The name of the environment's secret that holds the server's key.",
    )
    tasks = number_field(
        1, MAX_ROWS, default=100, help_text="The most training tasks to play, chosen at random."
    )
    samples = number_field(1, MAX_SAMPLES, default=1, help_text="Rollouts of each task.")
    min_reward = _float(default=1.0, help_text="A rollout with at least this reward is kept.")
    name = _name()
    max_tokens = serializers.IntegerField(default=4096, help_text="The longest reply, with any reasoning.")
    temperature = _float(required=False, allow_null=True, help_text="The server's own, unless set.")
    keep_reasoning = serializers.BooleanField(
        default=False,
        help_text="Also demonstrate reasoning that the server reports apart, for a model that thinks.",
    )
    concurrency = serializers.IntegerField(default=8, help_text="The most requests at once.")
    timeout = _float(default=300, help_text="Seconds that one request may take.")


class NewDemonstrationJobSerializer(DemonstrationSettingsSerializer):
    environment = id_field(Environment.objects.all())


class DemonstrationJobSerializer(serializers.ModelSerializer[DemonstrationJob]):
    environment = serializers.IntegerField(source="revision.environment_id")
    revision = serializers.IntegerField(source="revision.number")
    remote = serializers.DictField(help_text="The model, and how it is asked.")

    class Meta:
        model = DemonstrationJob
        fields = [
            *("id", "name", "project", "environment", "revision", "remote", "tasks", "samples", "min_reward"),
            *(
                "tasks_total",
                "tasks_done",
                "kept",
                "unscored",
                "best_reward",
                "first_failure",
                "first_rejected",
            ),
            *("dataset", *JOB_FIELDS),
        ]
