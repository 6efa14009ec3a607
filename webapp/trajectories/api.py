import math
from typing import Any

import django_filters
from django.db.models import Prefetch, QuerySet
from django.http import StreamingHttpResponse
from django.shortcuts import get_object_or_404
from drf_spectacular.types import OpenApiTypes
from drf_spectacular.utils import extend_schema
from rest_framework import generics, mixins, serializers
from rest_framework.decorators import action
from rest_framework.pagination import Cursor
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.serializers import Serializer

from rollouts.errors import InvalidInput
from rollouts.traces import traces
from webapp.api.filters import WholeNumber
from webapp.api.generics import ListWithin
from webapp.api.paging import Paging
from webapp.api.serializers import validated
from webapp.projects.api_base import Records
from webapp.runs.models import Run
from webapp.trajectories import serializers as shapes
from webapp.trajectories.exporting import CONTENT_TYPES, export_response
from webapp.trajectories.groups import with_rewards
from webapp.trajectories.models import Group, Rollout
from webapp.trajectories.search import curve
from webapp.trajectories.search.filters import SPLITS, AllRolloutFilters, RolloutFilters
from webapp.trajectories.search.query import Search
from webapp.trajectories.serializers import ONLY_IN_DETAIL, ROLLOUTS
from webapp.trajectories.stored_calls import calls_of
from webapp.trajectories.tokens import tokens_of
from webapp.trajectories.vocabularies import speller_of

GROUPS = with_rewards(Group.objects.select_related("environment", "evaluation").defer("evaluation__metrics"))
FILES = {(200, kind.partition(";")[0]): OpenApiTypes.BINARY for kind in CONTENT_TYPES.values()}


class TraceOptions(serializers.Serializer[Any]):
    trace = serializers.IntegerField(min_value=1, default=1)


class CurveOptions(serializers.Serializer[Any]):
    seconds = serializers.FloatField(
        min_value=0,
        max_value=curve.MAX_SECONDS,
        default=curve.SECONDS,
        help_text="How long to read text that no index serves, before answering from a sample.",
    )

    def validate_seconds(self, seconds: float) -> float:
        if math.isnan(seconds):
            raise serializers.ValidationError("A valid number is required.")
        return seconds


class ExportOptions(serializers.Serializer[Any]):
    format = serializers.RegexField(
        "^(jsonl|csv)\\Z", default="jsonl", error_messages={"invalid": "Give jsonl or csv."}
    )
    calls = serializers.BooleanField(default=False, help_text="Adds each call's tokens to JSONL.")
    images = serializers.BooleanField(
        default=True, help_text="JSONL holds each image as a `data:` URL. If false, it has only their hashes."
    )


class SearchPaging(Paging):
    """The same cursors, but a page ends where its search did, which may be short of a full one."""

    def paginate_queryset(self, queryset: Any, request: Request, view: Any = None) -> list[Any]:
        self.base_url, cursor = request.build_absolute_uri(), self.decode_cursor(request)
        self._found = Search(request.query_params, view.kwargs.get("pk")).find(
            self.get_page_size(request) or 1,
            int(cursor.position) if cursor and cursor.position else None,
            newest_first=view.ordering == ["-id"],
        )
        return list(queryset.filter(pk__in=self._found.ids).order_by(*view.ordering))

    def get_next_link(self) -> str | None:
        after = self._found.next
        return None if after is None else self.encode_cursor(Cursor(offset=0, reverse=False, position=after))


class Rollouts(mixins.ListModelMixin, Records):
    """Attempts at tasks."""

    queryset = ROLLOUTS
    filterset_class = AllRolloutFilters
    pagination_class = SearchPaging

    def get_queryset(self) -> Any:
        return ROLLOUTS.defer(*ONLY_IN_DETAIL) if self.action == "list" else ROLLOUTS.all()

    def get_serializer_class(self) -> type[shapes.RolloutSerializer]:
        return shapes.RolloutSerializer if self.action == "list" else shapes.RolloutDetailSerializer

    @extend_schema(parameters=[TraceOptions], responses=shapes.TraceTokensSerializer)
    @action(detail=True)
    def tokens(self, request: Request, pk: int) -> Response:
        """One of its traces, token by token."""
        rollout, number = self.get_object(), _options(TraceOptions, request)["trace"]
        calls = calls_of(rollout)
        chains = sorted(traces(calls)) or [[]]
        if number > len(chains):
            raise InvalidInput({"trace": f"The last trace of this rollout is {len(chains)}."})
        tokens = tokens_of(calls, chains[number - 1], rollout.group.status, speller_of(rollout.run_id))
        count = len(chains) if calls else 0
        return Response({"trace": number, "traces": count, "tokens": [each._asdict() for each in tokens]})


class RunRollouts(ListWithin):
    """A run's rollouts, oldest first. A slow search may give a short page that still has a `next`."""

    queryset = ROLLOUTS.defer(*ONLY_IN_DETAIL)
    serializer_class = shapes.RolloutSerializer
    filterset_class = RolloutFilters
    pagination_class = SearchPaging
    parent, parent_lookup, ordering = Run, "run", ["id"]


class SearchView(generics.GenericAPIView[Rollout]):
    """Takes the filters of a list of rollouts."""

    queryset = Rollout.objects.none()
    filterset_class = RolloutFilters
    pagination_class = None


class RunCurve(SearchView):
    @extend_schema(parameters=[CurveOptions], responses=shapes.SearchCurveSerializer, filters=True)
    def get(self, request: Request, pk: int) -> Response:
        """A search as a curve over the run. Filters on steps, `split` and `group` are ignored."""
        seconds = _options(CurveOptions, request)["seconds"]
        return Response(curve.curve_of(get_object_or_404(Run, pk=pk), request.query_params, seconds))


class RunExport(SearchView):
    def perform_content_negotiation(self, request: Request, force: bool = False) -> Any:
        """`format` and `Accept` are of the file. Errors are JSON all the same."""
        return super().perform_content_negotiation(request, force=True)

    @extend_schema(parameters=[ExportOptions], responses=FILES, filters=True)
    def get(self, request: Request, pk: int | None = None) -> StreamingHttpResponse:
        """Every match of a search as a file, oldest first."""
        run = None if pk is None else get_object_or_404(Run.objects.only("id"), pk=pk).pk
        options = _options(ExportOptions, request)
        name = f"run-{run}-rollouts" if run else "rollouts"
        return export_response(
            Search(request.query_params, run),
            name,
            options["format"],
            calls=options["calls"],
            images=options["images"],
        )


class AllExport(RunExport):
    filterset_class = AllRolloutFilters


class GroupFilters(django_filters.FilterSet):
    step = WholeNumber()
    eval_step = WholeNumber("evaluation__step")
    task = WholeNumber()
    position = WholeNumber("environment__position", help_text="Its environment's place in the run.")
    split = django_filters.ChoiceFilter(method="in_split", choices=SPLITS)
    status = django_filters.ChoiceFilter(choices=Group.Status.choices)

    def in_split(self, groups: QuerySet[Group], _: str, split: str) -> QuerySet[Group]:
        return groups.filter(evaluation__isnull=split == "training")


class RunGroups(ListWithin):
    """A run's groups, oldest first. With `task`, that task across the run."""

    queryset = GROUPS
    serializer_class = shapes.GroupSerializer
    filterset_class = GroupFilters
    parent, parent_lookup, ordering = Run, "run", ["id"]


class GroupDetail(generics.RetrieveAPIView[Group]):
    """A group with its rollouts."""

    queryset = GROUPS.prefetch_related(Prefetch("rollouts", ROLLOUTS.order_by("index")))
    serializer_class = shapes.GroupDetailSerializer


def _options(serializer: type[Serializer[Any]], request: Request) -> dict[str, Any]:
    """Only its own parameters are read, so that one which nothing takes is warned of."""
    query = request.query_params
    return validated(serializer, {name: query[name] for name in serializer().get_fields() if name in query})
