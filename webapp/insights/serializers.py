from typing import Any

from rest_framework import serializers

from webapp.api.serializers import number_field
from webapp.insights.curves import DEFAULT_POINTS, LAST_STEP, MAX_POINTS
from webapp.insights.differences import MAX_RUNS
from webapp.insights.ledger import FATES
from webapp.insights.links import links_of
from webapp.insights.models import Finding

Plain = serializers.Serializer[Any]
SEARCH = "The query parameters with which `runs/ID/rollouts/` finds its rollouts."


def _values(**options: Any) -> serializers.ListField:
    return serializers.ListField(child=serializers.FloatField(allow_null=True), **options)


class FindingSerializer(serializers.ModelSerializer[Finding]):
    evidence = serializers.DictField(child=serializers.FloatField())
    search = serializers.DictField(child=serializers.CharField(), help_text=SEARCH)
    links = serializers.SerializerMethodField(
        help_text="For `emerging_behaviour`, the paths of pages: `search`, `bench`, and `fork` or else `clone`."
    )

    class Meta:
        model = Finding
        exclude = ["run"]

    def get_links(self, finding: Finding) -> dict[str, str]:
        return links_of(finding)


class BehaviourSerializer(Plain):
    kind = serializers.CharField(source="behaviour.kind", help_text="`phrase`, `repetition` or `tools`.")
    title = serializers.CharField(source="behaviour.title")
    environment = serializers.CharField(source="played.name")
    onset_step = serializers.IntegerField(source="behaviour.onset_step", help_text="Where its rise began.")
    share_before = serializers.FloatField(source="behaviour.share_before")
    share_now = serializers.FloatField(source="behaviour.share_now")
    push = serializers.DictField(
        source="behaviour.push",
        child=serializers.FloatField(),
        help_text="The mean advantage of its rollouts, split by reward component.",
    )
    reward = serializers.CharField(
        source="behaviour.reward",
        allow_null=True,
        help_text="The component that pushes it most, if any does.",
    )
    verdict = serializers.CharField(
        source="behaviour.verdict", help_text="`suspect`, `asked_for`, `rewarded` or `unrewarded`."
    )
    reason = serializers.CharField(source="behaviour.reason")
    search = serializers.DictField(child=serializers.CharField(), help_text=SEARCH)


class BehaviourListSerializer(Plain):
    results = BehaviourSerializer(many=True)
    next = serializers.CharField(allow_null=True, help_text="Always null.")


class AnswerSerializer(Plain):
    tone = serializers.ChoiceField(["good", "warning", "bad", "neutral"])
    verdict = serializers.CharField()
    text = serializers.CharField()
    facts = serializers.DictField(child=serializers.CharField())


class AnswersSerializer(Plain):
    moving = AnswerSerializer()
    learning = AnswerSerializer()
    correct = AnswerSerializer()


class RemedySerializer(Plain):
    kind = serializers.CharField()
    title = serializers.CharField()
    text = serializers.CharField()
    path = serializers.CharField(help_text="Of the page where it is applied.")


class RemedyListSerializer(Plain):
    results = RemedySerializer(many=True)
    next = serializers.URLField(allow_null=True)


class LedgerEntrySerializer(Plain):
    fate = serializers.ChoiceField(list(FATES))
    meaning = serializers.CharField()
    rollouts = serializers.IntegerField()
    share = serializers.FloatField()


class LedgerSerializer(Plain):
    begun = serializers.IntegerField()
    entries = LedgerEntrySerializer(many=True)
    unaccounted = serializers.IntegerField(help_text="`begun` less the entries: 0 where it balances.")


class CurveQuery(Plain):
    first = number_field(0, LAST_STEP, default=0, help_text="The first step.")
    last = number_field(0, LAST_STEP, default=LAST_STEP)
    points = number_field(10, MAX_POINTS, default=DEFAULT_POINTS, help_text="A longer range is thinned.")

    def validate(self, query: dict[str, int]) -> dict[str, int]:
        if query["first"] > query["last"]:
            raise serializers.ValidationError({"last": "It must not be below `first`."})
        return query


class CurveLineSerializer(Plain):
    name = serializers.CharField(help_text="Empty where the metric is one number.")
    values = _values()
    smoothed = _values(help_text="A moving average over every step, thinned out or not.")


class CurveSerializer(Plain):
    metric = serializers.CharField()
    count = serializers.IntegerField(help_text="Steps in the range, before thinning.")
    steps = serializers.ListField(child=serializers.IntegerField())
    lines = CurveLineSerializer(many=True)
    band = serializers.ListField(
        child=_values(), help_text="For `held_out`, its interval's low and high ends."
    )
    span = serializers.FloatField(help_text="The steps that `smoothed` averages over.")
    absent = serializers.FloatField(
        allow_null=True, help_text="The value of a line that a step does not list."
    )


class LogSerializer(Plain):
    name = serializers.CharField()
    title = serializers.CharField()


class LogListSerializer(Plain):
    results = LogSerializer(many=True)
    next = serializers.CharField(allow_null=True, help_text="Always null.")


class LogQuery(Plain):
    offset = serializers.IntegerField(
        min_value=0, required=False, help_text="The byte to read from. Without it, the log's end is given."
    )


class LogPieceSerializer(Plain):
    text = serializers.CharField(help_text="At most 64 KiB.")
    offset = serializers.IntegerField()
    next_offset = serializers.IntegerField(help_text="The `offset` to ask for next.")
    size = serializers.IntegerField()


class ComparisonQuery(Plain):
    run = serializers.ListField(
        child=number_field(1, 2**63 - 1),
        max_length=MAX_RUNS,
        help_text="Once for each run. The first is the baseline.",
    )


class SettingDifferenceSerializer(Plain):
    name = serializers.CharField()
    values = serializers.ListField(
        child=serializers.CharField(allow_null=True), help_text="One for each run."
    )


class TextChangeSerializer(Plain):
    name = serializers.CharField()
    run = serializers.IntegerField(help_text="The run whose text differs from the baseline's.")
    diff = serializers.ListField(child=serializers.CharField(), help_text="The lines of a unified diff.")


class ComparisonSerializer(Plain):
    runs = serializers.ListField(child=serializers.IntegerField())
    settings = SettingDifferenceSerializer(many=True)
    texts = TextChangeSerializer(many=True)
    same = serializers.IntegerField(help_text="How many settings and texts all the runs share.")


class PairingQuery(Plain):
    before = serializers.CharField(help_text="An evaluation, as `RUN:STEP`.")
    after = serializers.CharField(help_text="Another, of the same dataset.")
    offset = serializers.IntegerField(min_value=0, default=0, help_text="Pairs to skip.")
    page_size = number_field(1, 1000, default=100)


class PairSerializer(Plain):
    environment = serializers.CharField()
    task = serializers.IntegerField()
    before = serializers.FloatField()
    after = serializers.FloatField()
    difference = serializers.FloatField()
    before_group = serializers.IntegerField()
    after_group = serializers.IntegerField()


class PairingSerializer(Plain):
    tasks = serializers.IntegerField(help_text="Those that both evaluations scored.")
    unpaired = serializers.IntegerField(help_text="Those that only one did.")
    before_mean = serializers.FloatField()
    after_mean = serializers.FloatField()
    difference = serializers.FloatField(help_text="The mean of after less before.")
    low = serializers.FloatField(allow_null=True, help_text="The low end of its 95% interval.")
    high = serializers.FloatField(allow_null=True)
    verdict = serializers.ChoiceField(["better", "worse", "unclear"])
    reason = serializers.CharField(help_text="For the verdict.")
    better = serializers.IntegerField()
    worse = serializers.IntegerField()
    unchanged = serializers.IntegerField()
    caveats = serializers.ListField(child=serializers.CharField())
    results = PairSerializer(many=True, help_text="Worst first.")
    next = serializers.CharField(allow_null=True)
