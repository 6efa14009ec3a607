from django.db.models import QuerySet
from django.shortcuts import get_object_or_404
from django_filters import rest_framework as filters
from drf_spectacular.utils import extend_schema
from rest_framework import mixins
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from webapp.accounts.authentication import user_of
from webapp.api.filters import WholeNumber
from webapp.api.generics import ListWithin
from webapp.api.serializers import validated
from webapp.bench import serializers
from webapp.bench.comparison import summary_of
from webapp.bench.lineage import lineage_of
from webapp.bench.models import UNRANKED, Rescore, RescoredGroup, Trial
from webapp.bench.repair import fork_checkpoint, start_rescore, stop_rescore
from webapp.bench.trials import start_trial
from webapp.launching.outline import without_defaults
from webapp.projects.api_base import Records
from webapp.runs.models import Checkpoint, Run
from webapp.runs.serializers import RunSerializer


class Trials(Records):
    """Jobs that try and probe rewards. They are kept for at least a day."""

    queryset = Trial.objects.all()
    serializer_class = serializers.TrialSerializer

    @extend_schema(request=serializers.NewTrialSerializer, responses={201: serializers.TrialSerializer})
    def create(self, request: Request) -> Response:
        """Queues a trial. Poll it for the result."""
        trial = start_trial(**self.body(serializers.NewTrialSerializer), user=self.user)
        return Response(serializers.TrialSerializer(trial).data, 201)


class RescoreFilters(filters.FilterSet):
    run = WholeNumber()


class Rescores(mixins.ListModelMixin, Records):
    """Jobs that score a run's stored rollouts with another revision's rewards, and change none of them."""

    queryset = Rescore.objects.select_related("revision")
    serializer_class = serializers.RescoreSerializer
    filterset_class = RescoreFilters

    @extend_schema(request=serializers.NewRescoreSerializer, responses={201: serializers.RescoreSerializer})
    def create(self, request: Request) -> Response:
        rescore = start_rescore(**self.body(serializers.NewRescoreSerializer), user=self.user)
        return Response(serializers.RescoreSerializer(rescore).data, 201)

    @extend_schema(request=None)
    @action(["post"], detail=True)
    def stop(self, request: Request, pk: int) -> Response:
        """Keeps what it has scored so far."""
        return Response(serializers.RescoreSerializer(stop_rescore(self.get_object())).data)

    @extend_schema(responses=serializers.RescoreSummarySerializer)
    @action(detail=True)
    def summary(self, request: Request, pk: int) -> Response:
        """The old and new mean of each step, and what became of the groups' rankings, so far."""
        return Response(serializers.RescoreSummarySerializer(summary_of(self.get_object())).data)


class RescoredGroupFilters(filters.FilterSet):
    step = WholeNumber()
    change = filters.ChoiceFilter(choices=RescoredGroup.Change.choices, method="changed")

    def changed(self, groups: QuerySet[RescoredGroup], _: str, change: str) -> QuerySet[RescoredGroup]:
        return groups.filter(change=change).exclude(UNRANKED)


class RescoredGroups(ListWithin):
    """Each group's rewards, before and after."""

    queryset = RescoredGroup.objects.all()
    serializer_class = serializers.RescoredGroupSerializer
    filterset_class = RescoredGroupFilters
    parent, parent_lookup, ordering = Rescore, "rescore", ["id"]


class Forks(APIView):
    @extend_schema(request=serializers.NewForkSerializer, responses={201: RunSerializer})
    def post(self, request: Request, pk: int) -> Response:
        """Launches a run that begins at step 0 with this checkpoint's weights."""
        checkpoint = get_object_or_404(Checkpoint, pk=pk)
        body = validated(serializers.NewForkSerializer, request.data)
        body["config"] = without_defaults(checkpoint.run.parsed_config()) | body["config"]
        return Response(RunSerializer(fork_checkpoint(checkpoint, **body, user=user_of(request))).data, 201)


class RunLineage(APIView):
    @extend_schema(responses=serializers.LineageSerializer)
    def get(self, request: Request, pk: int) -> Response:
        """The runs that this one was forked from, and those that were forked from it."""
        return Response(serializers.LineageSerializer(lineage_of(get_object_or_404(Run, pk=pk))).data)
