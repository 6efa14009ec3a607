import django_filters
from django.shortcuts import get_object_or_404
from drf_spectacular.utils import OpenApiParameter, extend_schema
from rest_framework.exceptions import NotFound
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.utils.urls import replace_query_param
from rest_framework.views import APIView

from webapp.api.generics import ListWithin
from webapp.api.serializers import validated
from webapp.errors import Conflict
from webapp.insights import logs, serializers
from webapp.insights.answers import answers_of
from webapp.insights.behaviours.history import behaviours_of
from webapp.insights.curves import METRICS, curve_of
from webapp.insights.differences import chosen_runs, differences_of
from webapp.insights.ledger import ledger_of
from webapp.insights.models import Finding
from webapp.insights.pairing import evaluation_named, pair_up
from webapp.insights.remedies import remedies_of
from webapp.runs.models import Run


class Health(APIView):
    @extend_schema(responses=serializers.AnswersSerializer)
    def get(self, request: Request, pk: int) -> Response:
        """Whether a training run is moving, learning and correct."""
        run = get_object_or_404(Run, pk=pk)
        if run.kind != Run.Kind.TRAINING:
            raise Conflict("This run only evaluates. Its status and phase say how it is doing.")
        return Response(
            serializers.AnswersSerializer(answers_of(run, list(Finding.objects.filter(run=run)))).data
        )


class FindingFilters(django_filters.FilterSet):
    active = django_filters.BooleanFilter()
    kind = django_filters.CharFilter()


class Findings(ListWithin):
    """What was found amiss in a run, oldest first."""

    parent, parent_lookup, ordering = Run, "run", ["id"]
    queryset = Finding.objects.all()
    serializer_class = serializers.FindingSerializer
    filterset_class = FindingFilters


class Behaviours(APIView):
    @extend_schema(responses=serializers.BehaviourListSerializer)
    def get(self, request: Request, pk: int) -> Response:
        """The phrases, repetitions and tool sequences whose share is rising, suspects first."""
        found = behaviours_of(get_object_or_404(Run, pk=pk))
        return Response(serializers.BehaviourListSerializer({"results": found, "next": None}).data)


class Remedies(APIView):
    @extend_schema(responses=serializers.RemedyListSerializer)
    def get(self, request: Request, pk: int) -> Response:
        """The ways out of flat groups that fit this run. Empty unless it has many."""
        run = get_object_or_404(Run, pk=pk)
        found = remedies_of(run, list(Finding.objects.filter(run=run)))
        return Response(serializers.RemedyListSerializer({"results": found, "next": None}).data)


class Ledger(APIView):
    @extend_schema(responses=serializers.LedgerSerializer)
    def get(self, request: Request, pk: int) -> Response:
        """What became of every rollout that the run has begun."""
        return Response(serializers.LedgerSerializer(ledger_of(get_object_or_404(Run, pk=pk))).data)


class Curve(APIView):
    @extend_schema(
        parameters=[serializers.CurveQuery, OpenApiParameter("metric", str, "path", enum=list(METRICS))],
        responses=serializers.CurveSerializer,
    )
    def get(self, request: Request, pk: int, metric: str) -> Response:
        """One metric by step. A long range is thinned, keeping its highs and lows."""
        run = get_object_or_404(Run, pk=pk)
        if metric not in METRICS:
            raise NotFound(f"There is no such metric. These exist: {', '.join(METRICS)}.")
        curve = curve_of(run, metric, **validated(serializers.CurveQuery, request.query_params))
        return Response(serializers.CurveSerializer(curve).data)


class Logs(APIView):
    @extend_schema(operation_id="runs_logs_list", responses=serializers.LogListSerializer)
    def get(self, request: Request, pk: int) -> Response:
        """The logs of a run's attempts and parts, newest first."""
        found = logs.logs_of(get_object_or_404(Run, pk=pk))
        return Response(serializers.LogListSerializer({"results": found, "next": None}).data)


class LogPiece(APIView):
    @extend_schema(parameters=[serializers.LogQuery], responses=serializers.LogPieceSerializer)
    def get(self, request: Request, pk: int, name: str) -> Response:
        """A piece of a log. To follow it, ask again from `next_offset`."""
        known = {log.name: log for log in logs.logs_of(get_object_or_404(Run, pk=pk))}
        if name not in known:
            raise NotFound("The run has no such log.")
        piece = logs.read(known[name], **validated(serializers.LogQuery, request.query_params))
        return Response(serializers.LogPieceSerializer(piece).data)


class Comparison(APIView):
    @extend_schema(parameters=[serializers.ComparisonQuery], responses=serializers.ComparisonSerializer)
    def get(self, request: Request) -> Response:
        """The settings, prompts and reward code in which runs differ."""
        runs = chosen_runs(validated(serializers.ComparisonQuery, request.query_params)["run"])
        return Response(serializers.ComparisonSerializer(differences_of(runs)).data)


class PairedTasks(APIView):
    @extend_schema(parameters=[serializers.PairingQuery], responses=serializers.PairingSerializer)
    def get(self, request: Request) -> Response:
        """Two evaluations task by task, with a 95% interval for the mean difference."""
        query = validated(serializers.PairingQuery, request.query_params)
        pairing = pair_up(*(evaluation_named(query[side], side) for side in ("before", "after")))
        end = query["offset"] + query["page_size"]
        following = replace_query_param(request.build_absolute_uri(), "offset", end)
        page = {
            "results": pairing.pairs[query["offset"] : end],
            "next": following if end < pairing.tasks else None,
        }
        return Response(serializers.PairingSerializer({**vars(pairing), **page}).data)
