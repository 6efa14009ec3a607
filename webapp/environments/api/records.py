from dataclasses import replace
from typing import Any

from django.db import transaction
from drf_spectacular.utils import extend_schema
from rest_framework import mixins
from rest_framework.parsers import MultiPartParser
from rest_framework.request import Request
from rest_framework.response import Response

from rollouts.errors import InvalidInput
from webapp.api.filters import ProjectRecordFilters
from webapp.api.generics import ListWithin
from webapp.environments import services
from webapp.environments.models import ConnectionTest, Dataset, Environment, Revision, Task
from webapp.environments.serializers.records import (
    ConnectionTestSerializer,
    DatasetSerializer,
    EnvironmentSerializer,
    NewConnectionTestSerializer,
    RevisionSerializer,
    RowSerializer,
    UploadSerializer,
)
from webapp.projects.api_base import Records


class Datasets(mixins.ListModelMixin, Records):
    """Tables that were uploaded, or that a provider gave to a run. They never change."""

    queryset = Dataset.objects.all()
    serializer_class = DatasetSerializer
    filterset_class = ProjectRecordFilters
    parser_classes = [MultiPartParser]

    @extend_schema(request=UploadSerializer, responses={201: DatasetSerializer})
    def create(self, request: Request) -> Response:
        body = self.body(UploadSerializer)
        dataset = services.create_dataset(**body, filename=body["file"].name, user=self.user)
        return Response(DatasetSerializer(dataset).data, 201)


class Rows(ListWithin):
    """A dataset's rows, in the order of its file."""

    queryset = Task.objects.all()
    serializer_class = RowSerializer
    parent, parent_lookup, ordering = Dataset, "dataset", ["index"]


class Environments(mixins.ListModelMixin, Records):
    """Datasets, a prompt, a provider and rewards."""

    queryset = Environment.objects.select_related("current").prefetch_related("secrets")
    serializer_class = EnvironmentSerializer
    filterset_class = ProjectRecordFilters

    @extend_schema(responses={201: EnvironmentSerializer})
    def create(self, request: Request) -> Response:
        body = self.body(EnvironmentSerializer)
        created = services.create_environment(
            _changed(services.Draft(name=""), body), user=self.user, project=body.get("project")
        )
        return Response(EnvironmentSerializer(created).data, 201)

    def update(self, request: Request, pk: int) -> Response:
        """Makes a new revision, in which whatever is left out takes its default. Secrets stay."""
        return self._revise(self.get_object(), services.Draft(name=""), self.body(EnvironmentSerializer))

    @transaction.atomic
    def partial_update(self, request: Request, pk: int) -> Response:
        """Makes a new revision, in which each top-level field that is given is replaced whole."""
        # Locked before it is read, so that two patches at once both take effect.
        environment = Environment.objects.select_for_update().get(pk=self.get_object().pk)
        return self._revise(
            environment, services.draft_of(environment), self.body(EnvironmentSerializer, partial=True)
        )

    def _revise(self, environment: Environment, base: services.Draft, body: dict[str, Any]) -> Response:
        if body.get("project") and body["project"].pk != environment.project_id:
            raise InvalidInput({"project": "An environment cannot move to another project."})
        revised = services.revise_environment(environment, _changed(base, body), user=self.user)
        return Response(EnvironmentSerializer(revised).data)


class ConnectionTests(Records):
    """Jobs that open an environment without a model. They are kept for a day."""

    queryset = ConnectionTest.objects.all()
    serializer_class = ConnectionTestSerializer

    @extend_schema(request=NewConnectionTestSerializer, responses={201: ConnectionTestSerializer})
    def create(self, request: Request) -> Response:
        """Queues a test of a saved environment, or of settings that are not saved. Poll it for the result."""
        body = self.body(NewConnectionTestSerializer)
        environment = body.get("environment")
        draft = _changed(services.draft_of(environment) if environment else services.Draft(name=""), body)
        test = services.start_connection_test(
            draft, environment=environment, user=self.user, project=body.get("project")
        )
        return Response(ConnectionTestSerializer(test).data, 201)


def _changed(base: services.Draft, body: dict[str, Any]) -> services.Draft:
    content = body.get("current", {})
    own = {name: body[name] for name in ("name", "secrets") if name in body}
    return replace(base, **own, **{**content, "spec": {**base.spec, **content.get("spec", {})}})


class Revisions(ListWithin):
    """An environment's revisions, oldest first."""

    queryset = Revision.objects.all()
    serializer_class = RevisionSerializer
    parent, parent_lookup, ordering = Environment, "environment", ["number"]
