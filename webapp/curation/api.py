from django.shortcuts import get_object_or_404
from django_filters import rest_framework as filters
from drf_spectacular.utils import extend_schema
from rest_framework import mixins
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.utils.urls import replace_query_param
from rest_framework.views import APIView

from webapp.accounts.authentication import user_of
from webapp.api.filters import WholeNumber
from webapp.api.serializers import validated
from webapp.curation import serializers
from webapp.curation.demonstrating import save_kept, start_demonstrating, stop_demonstrating
from webapp.curation.filtering import filter_by_pass_rate
from webapp.curation.models import DemonstrationJob
from webapp.curation.pass_rates import pass_rates_of, passed_over
from webapp.curation.saved_searches import save_search
from webapp.environments.models import Environment
from webapp.projects.api_base import Records
from webapp.runs.models import Run


class PassRates(APIView):
    @extend_schema(parameters=[serializers.RatesPageQuery], responses=serializers.PassRatesSerializer)
    def get(self, request: Request, pk: int) -> Response:
        """Each task's pass rate in training or in an evaluation. Unscored rollouts do not count."""
        run = get_object_or_404(Run, pk=pk)
        query = validated(serializers.RatesPageQuery, request.query_params)
        order, offset, size = (query.pop(name) for name in ("order", "offset", "page_size"))
        rates, end = pass_rates_of(run, **query), offset + size
        following = replace_query_param(request.build_absolute_uri(), "offset", end)
        page = {
            "results": rates.ordered(order)[offset:end],
            "next": following if end < len(rates.tasks) else None,
        }
        return Response(
            serializers.PassRatesSerializer({"rates": rates, "passed_over": passed_over(run), **page}).data
        )


class PassRateFilter(APIView):
    @extend_schema(request=serializers.NewFilteredSerializer, responses={201: serializers.FilteredSerializer})
    def post(self, request: Request, pk: int) -> Response:
        """Makes a dataset of the tasks whose pass rate is in a range."""
        run, body = get_object_or_404(Run, pk=pk), validated(serializers.NewFilteredSerializer, request.data)
        query = {name: body.pop(name) for name in serializers.RatesQuery().get_fields() if name in body}
        filtered = filter_by_pass_rate(pass_rates_of(run, **query), **body, user=user_of(request))
        return Response(serializers.FilteredSerializer(filtered).data, 201)


class SavedSearches(APIView):
    @extend_schema(
        request=serializers.NewSavedSearchSerializer, responses={201: serializers.SavedSearchSerializer}
    )
    def post(self, request: Request, pk: int) -> Response:
        """Saves the environment's stored rollouts that match a search as a dataset for `loss: sft`."""
        environment = get_object_or_404(Environment, pk=pk)
        body = validated(serializers.NewSavedSearchSerializer, request.data)
        saved = save_search(environment, **body, user=user_of(request))
        return Response(serializers.SavedSearchSerializer(saved).data, 201)


class DemonstrationJobFilters(filters.FilterSet):
    environment = WholeNumber("revision__environment")


class DemonstrationJobs(mixins.ListModelMixin, Records):
    """Jobs in which a model behind an OpenAI-compatible URL plays an environment, to make a dataset for `loss: sft`."""

    queryset = DemonstrationJob.objects.select_related("revision")
    serializer_class = serializers.DemonstrationJobSerializer
    filterset_class = DemonstrationJobFilters

    @extend_schema(request=serializers.NewDemonstrationJobSerializer, responses={201: serializer_class})
    def create(self, request: Request) -> Response:
        """Queues a job. Poll it for its `dataset`."""
        job = start_demonstrating(**self.body(serializers.NewDemonstrationJobSerializer), user=self.user)
        return Response(self.get_serializer(job).data, 201)

    @extend_schema(request=None)
    @action(["post"], detail=True)
    def stop(self, request: Request, pk: int) -> Response:
        """What it has kept so far can then be saved."""
        return Response(self.get_serializer(stop_demonstrating(self.get_object())).data)

    @extend_schema(request=None)
    @action(["post"], detail=True)
    def save(self, request: Request, pk: int) -> Response:
        """Makes the dataset of a job that was stopped or has failed."""
        return Response(self.get_serializer(save_kept(self.get_object())).data)
