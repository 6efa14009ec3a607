"""The routes that import, compare, split and preview data."""

from drf_spectacular.utils import extend_schema
from rest_framework import mixins
from rest_framework.request import Request
from rest_framework.response import Response

from webapp.api.filters import ProjectRecordFilters
from webapp.api.serializers import validated
from webapp.environments.duplicates import Duplicates, check_data
from webapp.environments.hub.imports import start_hub_import
from webapp.environments.models import Dataset, Environment, HubImport, PromptPreview
from webapp.environments.serializers.data import (
    ComparisonSerializer,
    DataCheckSerializer,
    HubImportSerializer,
    NewHubImportSerializer,
    NewPromptPreviewSerializer,
    NewSplitSerializer,
    PromptPreviewSerializer,
    RepeatsQuerySerializer,
    RepeatsSerializer,
    SplitSerializer,
)
from webapp.environments.serializers.records import DatasetSerializer
from webapp.environments.subsets import copy_without, split_dataset
from webapp.launching.previews import start_preview
from webapp.projects.api_base import Records


class DatasetActions(Records):
    """Apart from `Datasets`, whose bodies are uploads and not JSON."""

    queryset = Dataset.objects.all()

    @extend_schema(parameters=[RepeatsQuerySerializer], responses=RepeatsSerializer)
    def duplicates(self, request: Request, pk: int) -> Response:
        """The tasks that it repeats, or that another dataset has too."""
        query = validated(RepeatsQuerySerializer, request.query_params)
        offset = query.pop("offset")
        duplicates = Duplicates(self.get_object(), **query)
        return Response(RepeatsSerializer(duplicates, context={"offset": offset}).data)

    @extend_schema(request=ComparisonSerializer, responses={201: DatasetSerializer})
    def deduplicate(self, request: Request, pk: int) -> Response:
        """Makes a copy without the rows that repeat an earlier one, or that another dataset has too."""
        duplicates = Duplicates(self.get_object(), **self.body(ComparisonSerializer))
        return Response(DatasetSerializer(copy_without(duplicates, user=self.user)).data, 201)

    @extend_schema(request=NewSplitSerializer, responses={201: SplitSerializer})
    def split(self, request: Request, pk: int) -> Response:
        """Makes a training and a held-out dataset. Duplicates stay on one side."""
        training = split_dataset(self.get_object(), **self.body(NewSplitSerializer), user=self.user)
        return Response(SplitSerializer(training).data, 201)


class DataChecks(Records):
    queryset = Environment.objects.select_related("current__dataset", "current__eval_dataset")
    serializer_class = DataCheckSerializer

    def retrieve(self, request: Request, pk: int) -> Response:
        """Duplicates in its datasets and overlap between them, by the columns that its prompt reads."""
        return Response(DataCheckSerializer(check_data(self.get_object().revision)).data)


class HubImports(mixins.ListModelMixin, Records):
    """Jobs that make a dataset of one split of a Hugging Face dataset."""

    queryset = HubImport.objects.all()
    serializer_class = HubImportSerializer
    filterset_class = ProjectRecordFilters

    @extend_schema(request=NewHubImportSerializer, responses={201: HubImportSerializer})
    def create(self, request: Request) -> Response:
        """Queues an import. Poll it until it has ended, and then read `dataset`."""
        job = start_hub_import(**self.body(NewHubImportSerializer), user=self.user)
        return Response(HubImportSerializer(job).data, 201)


class PromptPreviews(Records):
    """Jobs that render an environment's prompts through a model's chat template, and count their tokens."""

    queryset = PromptPreview.objects.select_related("revision")
    serializer_class = PromptPreviewSerializer

    @extend_schema(request=NewPromptPreviewSerializer, responses={201: PromptPreviewSerializer})
    def create(self, request: Request) -> Response:
        """Queues a preview of the newest revision. Poll it for the result."""
        body = self.body(NewPromptPreviewSerializer)
        preview = start_preview(body.pop("environment").revision, **body, user=self.user)
        return Response(PromptPreviewSerializer(preview).data, 201)
