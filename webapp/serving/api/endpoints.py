import django_filters
from django.urls import reverse
from drf_spectacular.utils import extend_schema
from rest_framework import mixins, serializers
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response

from webapp.api.filters import WholeNumber
from webapp.api.serializers import JOB_FIELDS, Body
from webapp.jobs.models import Status
from webapp.projects.api_base import Records, id_field
from webapp.runs.api import FORBIDDEN_BY_STATUS
from webapp.runs.models import Checkpoint
from webapp.serving import services
from webapp.serving.models import Endpoint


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
