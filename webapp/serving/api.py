from typing import Any

import django_filters
from django.http import HttpResponse
from django.shortcuts import get_object_or_404
from django.urls import reverse
from drf_spectacular.types import OpenApiTypes
from drf_spectacular.utils import extend_schema
from rest_framework import mixins, serializers
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from rollouts.gateway.refusals import Refusal
from webapp.api.downloads import AnyAccept
from webapp.api.filters import WholeNumber
from webapp.api.serializers import JOB_FIELDS, Body
from webapp.jobs.models import Status
from webapp.projects.api_base import Records, id_field
from webapp.runs.api import FORBIDDEN_BY_STATUS
from webapp.runs.models import Checkpoint
from webapp.serving import services
from webapp.serving.models import Endpoint
from webapp.serving.relay import ask


class NewEndpointSerializer(Body):
    checkpoint = id_field(Checkpoint.objects.all())
    idle_minutes = serializers.IntegerField(
        default=services.IDLE_MINUTES, allow_null=True, help_text="Null keeps it until it is stopped."
    )


class EndpointSerializer(serializers.ModelSerializer[Endpoint]):
    is_ready = serializers.BooleanField()
    url = serializers.SerializerMethodField(help_text="The base URL for an OpenAI client.")

    class Meta:
        model = Endpoint
        fields = ["id", "checkpoint", "url", "is_ready", "idle_minutes", "worker", *JOB_FIELDS]

    def get_url(self, endpoint: Endpoint) -> str:
        path = reverse("api:endpoint-detail", args=[endpoint.pk])
        return str(self.context["request"].build_absolute_uri(f"{path}v1"))


class EndpointFilters(django_filters.FilterSet):
    checkpoint = WholeNumber()
    run = WholeNumber("checkpoint__run")
    status = django_filters.ChoiceFilter(choices=Status.choices)


class Endpoints(mixins.ListModelMixin, Records):
    """Checkpoints that a worker serves."""

    queryset = Endpoint.objects.all()
    serializer_class = EndpointSerializer
    filterset_class = EndpointFilters

    @extend_schema(request=NewEndpointSerializer, responses={201: EndpointSerializer})
    def create(self, request: Request) -> Response:
        """A checkpoint that is served already keeps its endpoint."""
        return Response(
            self.get_serializer(services.serve(**self.body(NewEndpointSerializer), user=self.user)).data, 201
        )

    @extend_schema(request=None, responses={200: EndpointSerializer, 409: FORBIDDEN_BY_STATUS})
    @action(["POST"], detail=True)
    def stop(self, request: Request, pk: int) -> Response:
        """Frees its device."""
        return Response(self.get_serializer(services.stop_endpoint(self.get_object())).data)


class OpenAiView(APIView):
    # An endpoint's own routes, which answer and refuse as OpenAI's do. A docstring would show in the schema.
    content_negotiation_class = AnyAccept

    def handle_exception(self, error: Exception) -> Response:
        if isinstance(error, Refusal):
            response, message, code = Response(status=error.status), error.message, error.code
        else:
            response, code = super().handle_exception(error), None
            [first, *_] = response.data.values()
            message = str(first[0] if isinstance(first, list) else first)
        kind = "server_error" if response.status_code >= 500 else "invalid_request_error"
        response.data = {"error": {"message": message, "type": kind, "param": None, "code": code}}
        return response


class Generate(OpenAiView):
    route = ""

    @extend_schema(request=OpenApiTypes.OBJECT, responses=OpenApiTypes.OBJECT)
    def post(self, request: Request, pk: int) -> HttpResponse:
        """As in OpenAI's API. The model `base` is the one that the run began with; any other is the checkpoint."""
        status, content_type, text = ask(get_object_or_404(Endpoint, pk=pk), self.route, dict(request.data))
        return HttpResponse(text, content_type, status)


class Models(OpenAiView):
    @extend_schema(responses=OpenApiTypes.OBJECT)
    def get(self, request: Request, pk: int) -> Response:
        """`trained` and `base`."""
        created = int(get_object_or_404(Endpoint, pk=pk).created_at.timestamp())
        shared: dict[str, Any] = {"object": "model", "created": created, "owned_by": "coppice"}
        return Response({"object": "list", "data": [{"id": name, **shared} for name in ("trained", "base")]})
