import django_filters
from django.db.models import BooleanField, ExpressionWrapper, F, OuterRef, Q, QuerySet, Subquery, Window
from django.db.models.functions import RowNumber
from django.http import StreamingHttpResponse
from django.utils.text import slugify
from drf_spectacular.types import OpenApiTypes
from drf_spectacular.utils import OpenApiParameter, OpenApiResponse, extend_schema
from rest_framework import mixins
from rest_framework.decorators import action
from rest_framework.exceptions import NotFound
from rest_framework.request import Request
from rest_framework.response import Response

from trainer.config.changes import Effect
from webapp.api.downloads import AnyAccept, download_response
from webapp.api.filters import AnyOf, AnyTextOf, WholeNumber
from webapp.api.generics import ListWithin
from webapp.api.ignored import keys_of
from webapp.automation.idempotency import FINGERPRINT_HEADER, KEY_HEADER, fingerprint_of, launch_once
from webapp.errors import Conflict
from webapp.housekeeping.api import Deletes, Relabels
from webapp.jobs.models import Status
from webapp.projects.api_base import Records
from webapp.projects.relabelling import LabelFilters
from webapp.projects.scope import require_role
from webapp.runs import services
from webapp.runs.exporting import export_checkpoint
from webapp.runs.filters import RunFilters
from webapp.runs.listing import with_environments, with_results
from webapp.runs.models import Change, Checkpoint, Evaluation, Event, Export, Part, Run, Step
from webapp.runs.resuming import resume_with
from webapp.runs.serializers import (
    ChangeSerializer,
    CheckpointSerializer,
    EvalSerializer,
    EventSerializer,
    ExportSerializer,
    LaunchSerializer,
    NewExportSerializer,
    PartSerializer,
    PrioritySerializer,
    ResumeSerializer,
    RunSerializer,
    StepSerializer,
)

FORBIDDEN_BY_STATUS = OpenApiResponse(description="The status forbids it.")
pins = extend_schema(
    request=None,
    responses={200: CheckpointSerializer, 409: OpenApiResponse(description="It has just been removed.")},
)
changes_status = extend_schema(request=None, responses={200: RunSerializer, 409: FORBIDDEN_BY_STATUS})
EVALUATION_OF_CHECKPOINT = Evaluation.objects.filter(run=OuterRef("run"), step=OuterRef("step"))
SCORED_CHECKPOINTS = Checkpoint.objects.select_related("run").annotate(
    reward_mean=Subquery(EVALUATION_OF_CHECKPOINT.values("reward_mean")[:1])
)


IDEMPOTENCY = [
    OpenApiParameter(
        KEY_HEADER,
        location="header",
        description="Up to 255 characters. Sent again with the same body, it gives the same run.",
    ),
    OpenApiParameter(
        FINGERPRINT_HEADER,
        location="header",
        description="Your own digest of the request, which is then compared in place of the body.",
    ),
    OpenApiParameter(
        "Idempotent-Replayed",
        bool,
        location="header",
        response=[201],
        description="Whether an earlier request with this key launched the run.",
    ),
]
KEY_IS_TAKEN = OpenApiResponse(description="The key was used for a different request.")


class Runs(Relabels, Deletes, mixins.ListModelMixin, Records):
    """Runs that train, and runs that only evaluate."""

    queryset = with_results(with_environments(Run.objects.all()))
    serializer_class = RunSerializer
    filterset_class = RunFilters

    @extend_schema(
        request=LaunchSerializer, parameters=IDEMPOTENCY, responses={201: RunSerializer, 409: KEY_IS_TAKEN}
    )
    def create(self, request: Request) -> Response:
        if (key := request.headers.get(KEY_HEADER)) is None:
            run, headers = self._launch(), {}
        else:
            fingerprint = request.headers.get(FINGERPRINT_HEADER, fingerprint_of(request.data))
            run, is_new = launch_once(self._launch, key=key, fingerprint=fingerprint, user=self.user)
            require_role(run)  # The user may have left its project since.
            headers = {"Idempotent-Replayed": "false" if is_new else "true"}
        run.refresh_from_db()  # It has been placed, or given its place in the queue.
        return Response(RunSerializer(run).data, 201, headers=headers)

    def _launch(self) -> Run:
        body = self.body(LaunchSerializer)
        if body.pop("kind") == Run.Kind.TRAINING:
            return services.launch_training(**body, user=self.user)
        return services.launch_evaluation(**body, user=self.user)

    @extend_schema(request=PrioritySerializer, responses={200: RunSerializer, 409: FORBIDDEN_BY_STATUS})
    @action(["POST"], detail=True)
    def priority(self, request: Request, pk: int) -> Response:
        """Moves a run in the queue. Nothing that is running is displaced."""
        run = services.set_priority(self.get_object(), **self.body(PrioritySerializer))
        run.refresh_from_db()
        return Response(RunSerializer(run).data)

    @changes_status
    @action(["POST"], detail=True)
    def pause(self, request: Request, pk: int) -> Response:
        """A running run saves a checkpoint first, so its status follows a moment later."""
        return Response(RunSerializer(services.pause_run(self.get_object())).data)

    @extend_schema(request=ResumeSerializer, responses={200: RunSerializer, 409: FORBIDDEN_BY_STATUS})
    @action(["POST"], detail=True)
    def resume(self, request: Request, pk: int) -> Response:
        """Queues a paused or failed run, which goes on from its latest checkpoint.

        With more `steps`, `epochs` or `max_minutes` in `config`, it also takes one that succeeded or was stopped.
        """
        run, keys = self.get_object(), keys_of(request._request)
        # This route once took no body, so one with neither field is still passed over, with a warning.
        body = (
            {} if keys and ResumeSerializer().fields.keys().isdisjoint(keys) else self.body(ResumeSerializer)
        )
        return Response(RunSerializer(resume_with(run, user=self.user, **body)).data)

    @changes_status
    @action(["POST"], detail=True)
    def stop(self, request: Request, pk: int) -> Response:
        """Ends a run. A running one saves a checkpoint first."""
        return Response(RunSerializer(services.stop_run(self.get_object())).data)


class ListWithinRun(ListWithin):
    parent, parent_lookup, ordering = Run, "run", ["step", "id"]


class Metrics(ListWithinRun):
    """One result for each step, from 1. A value is null where the step had nothing to measure."""

    queryset = Step.objects.all()
    serializer_class = StepSerializer


class Evals(ListWithinRun):
    """Held-out results by step. Step 0 is the untrained model."""

    queryset = Evaluation.objects.all()
    serializer_class = EvalSerializer


class Parts(ListWithinRun):
    """A run's separate collectors and further learner nodes, those that have ended included."""

    queryset = Part.objects.all()
    serializer_class = PartSerializer
    ordering = ["id"]


class Changes(ListWithinRun):
    """What was changed each time that the run was resumed, oldest first."""

    queryset = Change.objects.all()
    serializer_class = ChangeSerializer
    ordering = ["id"]


class EventFilters(django_filters.FilterSet):
    after = WholeNumber("seq", "gt", help_text="The last `seq` that you have.")
    type = AnyTextOf()


class Events(ListWithinRun):
    """What the run's websocket sends, for clients that would rather poll."""

    queryset = Event.objects.all()
    serializer_class = EventSerializer
    filterset_class = EventFilters
    ordering = ["seq"]


class CheckpointFilters(LabelFilters):
    order = django_filters.ChoiceFilter(choices=[("best", "By held-out reward")], method="ranked")

    def ranked(self, checkpoints: QuerySet[Checkpoint], *_: str) -> QuerySet[Checkpoint]:
        """Those that the latest reward has scored come first: another's scores cannot be compared."""
        later = Change.objects.filter(
            run=OuterRef("run"), effect=Effect.SCORING, attempt__gt=OuterRef("scored_in")
        )
        checkpoints = checkpoints.alias(scored_in=Subquery(EVALUATION_OF_CHECKPOINT.values("attempt")[:1]))
        checkpoints = checkpoints.alias(outdated_in=Subquery(later.values("attempt")[:1]))
        order = [
            ExpressionWrapper(Q(reward_mean=None), BooleanField()).asc(),
            F("outdated_in").desc(nulls_first=True),
            F("reward_mean").desc(),
            F("step").desc(),
        ]
        return checkpoints.annotate(rank=Window(RowNumber(), order_by=order))


class RunCheckpoints(ListWithinRun):
    """A run's checkpoints, oldest first. The last of a run that has succeeded is its final model."""

    queryset = SCORED_CHECKPOINTS
    serializer_class = CheckpointSerializer
    filterset_class = CheckpointFilters

    @property
    def ordering(self) -> list[str]:  # type: ignore[override]
        return ["rank"] if self.request.query_params.get("order") else ["step", "id"]


class Checkpoints(Relabels, Deletes, Records):
    """Saved weights."""

    queryset = SCORED_CHECKPOINTS
    serializer_class = CheckpointSerializer

    @pins
    @action(["POST"], detail=True)
    def pin(self, request: Request, pk: int) -> Response:
        """Keeps it, whatever the run's retention."""
        return Response(CheckpointSerializer(services.pin_checkpoint(self.get_object(), pinned=True)).data)

    @pins
    @action(["POST"], detail=True)
    def unpin(self, request: Request, pk: int) -> Response:
        """It may then be removed when its run next saves."""
        return Response(CheckpointSerializer(services.pin_checkpoint(self.get_object(), pinned=False)).data)

    @extend_schema(request=NewExportSerializer, responses={201: ExportSerializer})
    @action(["POST"], detail=True)
    def exports(self, request: Request, pk: int) -> Response:
        """Queues a job that packs the checkpoint for download, and may push it to the hub."""
        checkpoint, body = self.get_object(), self.body(NewExportSerializer)
        export = export_checkpoint(checkpoint, **body, user=self.user)
        return Response(ExportSerializer(export).data, 201)


class ExportFilters(LabelFilters):
    checkpoint = WholeNumber()
    run = WholeNumber("checkpoint__run")
    status = AnyOf(choices=Status.choices)


class Exports(Relabels, Deletes, mixins.ListModelMixin, Records):
    """Checkpoints packed for download. One succeeds only once it has been reloaded and compared."""

    queryset = Export.objects.all()
    serializer_class = ExportSerializer
    filterset_class = ExportFilters

    @extend_schema(responses={(200, "application/zip"): OpenApiTypes.BINARY, 409: FORBIDDEN_BY_STATUS})
    @action(["GET"], detail=True, content_negotiation_class=AnyAccept)
    def download(self, request: Request, pk: int) -> StreamingHttpResponse:
        """The export as a zip archive, once it has succeeded."""
        export = self.get_object()
        if export.status != Status.SUCCEEDED:
            raise Conflict(f"An export whose status is '{export.status}' cannot be downloaded.")
        checkpoint = export.checkpoint
        filename = f"{slugify(checkpoint.run.name) or 'model'}-step-{checkpoint.step}-{export.format}.zip"
        try:
            return download_response(export.archive, filename, "application/zip")
        except FileNotFoundError:
            raise NotFound("The archive is no longer on the server. Export the checkpoint again.") from None
