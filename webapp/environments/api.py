from dataclasses import replace
from typing import Any

import django_filters
from django.db import transaction
from django.db.models import QuerySet
from django.http import StreamingHttpResponse
from django.utils.http import content_disposition_header
from drf_spectacular.types import OpenApiTypes
from drf_spectacular.utils import extend_schema
from rest_framework import mixins
from rest_framework.decorators import action
from rest_framework.parsers import MultiPartParser
from rest_framework.request import Request
from rest_framework.response import Response

from rollouts.errors import InvalidInput
from webapp.api.downloads import AnyAccept, one_by_one
from webapp.api.filters import ProjectRecordFilters, WholeNumber
from webapp.api.generics import ListWithin
from webapp.api.paging import Paging
from webapp.api.serializers import validated
from webapp.environments import serializers, services
from webapp.environments.archives import parts_of, store_archive
from webapp.environments.downloading import dataset_download
from webapp.environments.duplicates import Duplicates, check_data
from webapp.environments.hub.imports import start_hub_import
from webapp.environments.models import (
    ConnectionTest,
    Dataset,
    Environment,
    FileArchive,
    HubImport,
    PromptPreview,
    Revision,
    Task,
)
from webapp.environments.subsets import copy_without, split_dataset
from webapp.housekeeping.api import Deletes, Relabels
from webapp.images.inlining import how_many_fit, inlined
from webapp.images.store import images_of
from webapp.launching.previews import start_preview
from webapp.projects.api_base import Records
from webapp.projects.relabelling import LabelFilters, relabel
from webapp.projects.services import usual_project
from webapp.records import LABEL_FIELDS
from webapp.tables import MAX_BYTES


class LabelledFilters(LabelFilters, ProjectRecordFilters):
    pass


class Datasets(mixins.ListModelMixin, Relabels, Deletes, Records):
    """Tables that were uploaded, or that a provider gave to a run. Their rows never change."""

    queryset = Dataset.objects.all()
    serializer_class = serializers.DatasetSerializer
    filterset_class = LabelledFilters
    parser_classes = [MultiPartParser]

    @extend_schema(request=serializers.UploadSerializer, responses={201: serializers.UploadedSerializer})
    def create(self, request: Request) -> Response:
        body = self.body(serializers.UploadSerializer)
        dataset = services.create_dataset(**body, filename=body["file"].name, user=self.user)
        return Response(serializers.UploadedSerializer(dataset).data, 201)

    @extend_schema(responses={(200, "application/x-ndjson"): OpenApiTypes.BINARY})
    @action(["GET"], detail=True, content_negotiation_class=AnyAccept)
    def download(self, request: Request, pk: int) -> StreamingHttpResponse:
        """Its rows as JSONL, with each image as a `data:` URL."""
        return dataset_download(self.get_object())


class RowPaging(Paging):
    """Puts the images into a page's rows, and ends it early where they are more than one file may hold."""

    most = Paging.max_page_size

    def get_page_size(self, request: Request) -> int:
        return min(super().get_page_size(request) or self.most, self.most)

    def paginate_queryset(self, queryset: Any, request: Request, view: Any = None) -> Any:
        page: Any = super().paginate_queryset(queryset, request, view)
        if not page or not (dataset := page[0].dataset).image_columns:
            return page
        stored = images_of(dataset.project_id)
        self.most = how_many_fit([task.data for task in page], stored, MAX_BYTES)
        if self.most < len(page):
            page = super().paginate_queryset(queryset, request, view)
        for task, row in zip(page, inlined([task.data for task in page], stored), strict=True):
            task.data = row
        return page


class Rows(ListWithin):
    """A dataset's rows, in the order of its file. An image is a `data:` URL."""

    queryset = Task.objects.all()
    serializer_class = serializers.RowSerializer
    pagination_class = RowPaging
    parent, parent_lookup, ordering = Dataset, "dataset", ["index"]


class FileArchiveFilters(django_filters.FilterSet):
    project = WholeNumber()
    digest = django_filters.CharFilter(
        method="having_digest", help_text="Without `project`, it is looked for where an upload would go."
    )

    def having_digest(self, archives: QuerySet[Any], _: str, digest: str) -> QuerySet[Any]:
        project = self.form.cleaned_data.get("project")
        return archives.filter(digest=digest, project=project or usual_project(self.request.user))


class FileArchives(mixins.ListModelMixin, Records):
    """Folders and files, which an environment names by `digest` in a `files_archive`. They never change."""

    queryset = FileArchive.objects.all()
    serializer_class = serializers.FileArchiveSerializer
    filterset_class = FileArchiveFilters
    parser_classes = [MultiPartParser]

    @extend_schema(
        request=serializers.ArchiveUploadSerializer,
        responses=dict.fromkeys((200, 201), serializers.FileArchiveSerializer),
    )
    def create(self, request: Request) -> Response:
        """Answers 200 if the project has these files already. It needs the permission to write code."""
        archive, is_new = store_archive(**self.body(serializers.ArchiveUploadSerializer), user=self.user)
        return Response(serializers.FileArchiveSerializer(archive).data, 201 if is_new else 200)

    @extend_schema(responses={(200, "application/zip"): OpenApiTypes.BINARY})
    @action(["GET"], detail=True, content_negotiation_class=AnyAccept)
    def download(self, request: Request, pk: int) -> StreamingHttpResponse:
        """The zip archive as it was uploaded."""
        archive = self.get_object()
        disposition = content_disposition_header(True, f"files-{archive.digest[:12]}.zip")
        headers = {"Content-Length": archive.size, "Content-Disposition": disposition}
        return StreamingHttpResponse(
            one_by_one(parts_of(archive)), content_type="application/zip", headers=headers
        )


class Environments(mixins.ListModelMixin, Deletes, Records):
    """Datasets, a prompt, a provider and rewards."""

    queryset = Environment.objects.select_related("current").prefetch_related("secrets")
    serializer_class = serializers.EnvironmentSerializer
    filterset_class = LabelledFilters

    @extend_schema(responses={201: serializers.EnvironmentSerializer})
    @transaction.atomic
    def create(self, request: Request) -> Response:
        body = self.body(serializers.EnvironmentSerializer)
        created = services.create_environment(
            _changed(services.Draft(name=""), body), user=self.user, project=body.get("project")
        )
        return Response(serializers.EnvironmentSerializer(_labelled(created, body)).data, 201)

    @transaction.atomic
    def update(self, request: Request, pk: int) -> Response:
        """Makes a new revision, in which whatever is left out takes its default. Secrets and labels stay."""
        return self._revise(
            self.get_object(), services.Draft(name=""), self.body(serializers.EnvironmentSerializer)
        )

    @transaction.atomic
    def partial_update(self, request: Request, pk: int) -> Response:
        """Makes a new revision, in which each top-level field that is given is replaced whole.

        A name, tags, notes and `archived` belong to no revision.
        """
        self.get_object().hold()  # Before it is read, so that two patches at once both take effect.
        environment, body = self.get_object(), self.body(serializers.EnvironmentSerializer, partial=True)
        if body.keys() <= {"name", *LABEL_FIELDS}:
            return Response(serializers.EnvironmentSerializer(relabel(environment, **body)).data)
        return self._revise(environment, services.draft_of(environment), body)

    def _revise(self, environment: Environment, base: services.Draft, body: dict[str, Any]) -> Response:
        if body.get("project") and body["project"].pk != environment.project_id:
            raise InvalidInput({"project": "An environment cannot move to another project."})
        revised = services.revise_environment(environment, _changed(base, body), user=self.user)
        return Response(serializers.EnvironmentSerializer(_labelled(revised, body)).data)


class ConnectionTests(Records):
    """Jobs that open an environment without a model. They are kept for a day."""

    queryset = ConnectionTest.objects.all()
    serializer_class = serializers.ConnectionTestSerializer

    @extend_schema(
        request=serializers.NewConnectionTestSerializer, responses={201: serializers.ConnectionTestSerializer}
    )
    def create(self, request: Request) -> Response:
        """Queues a test of a saved environment, or of settings that are not saved. Poll it for the result."""
        body = self.body(serializers.NewConnectionTestSerializer)
        environment = body.get("environment")
        draft = _changed(services.draft_of(environment) if environment else services.Draft(name=""), body)
        test = services.start_connection_test(
            draft, environment=environment, user=self.user, project=body.get("project")
        )
        return Response(serializers.ConnectionTestSerializer(test).data, 201)


def _labelled(environment: Environment, body: dict[str, Any]) -> Environment:
    labels = {name: body[name] for name in LABEL_FIELDS if name in body}
    return relabel(environment, **labels) if labels else environment


def _changed(base: services.Draft, body: dict[str, Any]) -> services.Draft:
    content = body.get("current", {})
    own = {name: body[name] for name in ("name", "secrets") if name in body}
    return replace(base, **own, **{**content, "spec": {**base.spec, **content.get("spec", {})}})


class Revisions(ListWithin):
    """An environment's revisions, oldest first."""

    queryset = Revision.objects.all()
    serializer_class = serializers.RevisionSerializer
    parent, parent_lookup, ordering = Environment, "environment", ["number"]


class DatasetActions(Records):
    """Apart from `Datasets`, whose bodies are uploads and not JSON."""

    queryset = Dataset.objects.all()

    @extend_schema(parameters=[serializers.RepeatsQuerySerializer], responses=serializers.RepeatsSerializer)
    def duplicates(self, request: Request, pk: int) -> Response:
        """The tasks that it repeats, or that another dataset has too."""
        query = validated(serializers.RepeatsQuerySerializer, request.query_params)
        offset = query.pop("offset")
        duplicates = Duplicates(self.get_object(), **query)
        return Response(serializers.RepeatsSerializer(duplicates, context={"offset": offset}).data)

    @extend_schema(request=serializers.ComparisonSerializer, responses={201: serializers.DatasetSerializer})
    def deduplicate(self, request: Request, pk: int) -> Response:
        """Makes a copy without the rows that repeat an earlier one, or that another dataset has too."""
        duplicates = Duplicates(self.get_object(), **self.body(serializers.ComparisonSerializer))
        return Response(serializers.DatasetSerializer(copy_without(duplicates, user=self.user)).data, 201)

    @extend_schema(request=serializers.NewSplitSerializer, responses={201: serializers.SplitSerializer})
    def split(self, request: Request, pk: int) -> Response:
        """Makes a training and a held-out dataset. Duplicates stay on one side."""
        training = split_dataset(
            self.get_object(), **self.body(serializers.NewSplitSerializer), user=self.user
        )
        return Response(serializers.SplitSerializer(training).data, 201)


class DataChecks(Records):
    queryset = Environment.objects.select_related("current__dataset", "current__eval_dataset")
    serializer_class = serializers.DataCheckSerializer

    def retrieve(self, request: Request, pk: int) -> Response:
        """Duplicates in its datasets and overlap between them, by the columns that its prompt reads."""
        return Response(serializers.DataCheckSerializer(check_data(self.get_object().revision)).data)


class HubImports(mixins.ListModelMixin, Records):
    """Jobs that make a dataset of one split of a Hugging Face dataset."""

    queryset = HubImport.objects.all()
    serializer_class = serializers.HubImportSerializer
    filterset_class = ProjectRecordFilters

    @extend_schema(
        request=serializers.NewHubImportSerializer, responses={201: serializers.HubImportSerializer}
    )
    def create(self, request: Request) -> Response:
        """Queues an import. Poll it until it has ended, and then read `dataset`."""
        job = start_hub_import(**self.body(serializers.NewHubImportSerializer), user=self.user)
        return Response(serializers.HubImportSerializer(job).data, 201)


class PromptPreviews(Records):
    """Jobs that render an environment's prompts through a model's chat template, and count their tokens."""

    queryset = PromptPreview.objects.select_related("revision")
    serializer_class = serializers.PromptPreviewSerializer

    @extend_schema(
        request=serializers.NewPromptPreviewSerializer, responses={201: serializers.PromptPreviewSerializer}
    )
    def create(self, request: Request) -> Response:
        """Queues a preview of the newest revision. Poll it for the result."""
        body = self.body(serializers.NewPromptPreviewSerializer)
        preview = start_preview(body.pop("environment").revision, **body, user=self.user)
        return Response(serializers.PromptPreviewSerializer(preview).data, 201)
