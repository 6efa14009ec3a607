from typing import Any, cast

from django.http import HttpResponse
from django.shortcuts import get_object_or_404
from drf_spectacular.types import OpenApiTypes
from drf_spectacular.utils import OpenApiResponse, extend_schema
from rest_framework import mixins
from rest_framework.decorators import action
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from rollouts.errors import InvalidInput
from webapp.accounts.models import User
from webapp.api.downloads import AnyAccept
from webapp.api.filters import ProjectRecordFilters, WholeNumber
from webapp.api.serializers import validated
from webapp.automation.idempotency import FINGERPRINT_HEADER, KEY_HEADER, fingerprint_of, launch_once
from webapp.errors import Conflict
from webapp.launching import run_files, services, sweep_results, sweeps
from webapp.launching.memory import plan_run
from webapp.launching.outline import clone_of, launch_of, outlined
from webapp.launching.presets import PRESETS
from webapp.launching.serializers import (
    LAUNCH_BODY,
    MemoryPlanningSerializer,
    NewMemoryPlanSerializer,
    NewRunFileSerializer,
    NewSweepSerializer,
    PreflightSerializer,
    PresetPageSerializer,
    ReadRunFileSerializer,
    RunFileSerializer,
    SweepChangeSerializer,
    SweepCurvesQuerySerializer,
    SweepCurvesSerializer,
    SweepResultsSerializer,
    SweepSerializer,
)
from webapp.projects.api_base import Records
from webapp.projects.scope import require_role
from webapp.runs.api import IDEMPOTENCY, KEY_IS_TAKEN
from webapp.runs.models import Run
from webapp.runs.serializers import LaunchSerializer, RunSerializer

YAML: dict[Any, Any] = {(200, "application/yaml"): OpenApiTypes.STR}
LAUNCH_FIELDS = ("name", "mix", "config", "priority")


class Presets(APIView):
    @extend_schema(responses=PresetPageSerializer)
    def get(self, request: Request) -> Response:
        """Settings to start from. A preset's `config` goes into `POST runs/` as it is."""
        return Response({"results": [preset._asdict() for preset in PRESETS.values()], "next": None})


class Clone(APIView):
    @extend_schema(responses={200: LAUNCH_BODY})
    def get(self, request: Request, pk: int) -> Response:
        """The body that launches this run again. Change what you like, and send it to `POST runs/`."""
        return Response(clone_of(get_object_or_404(Run, pk=pk)).body())


class RunFileOfRun(APIView):
    content_negotiation_class = AnyAccept

    @extend_schema(responses=YAML)
    def get(self, request: Request, pk: int) -> HttpResponse:
        """The run as a file for `coppice run`."""
        return run_files.as_download(launch_of(get_object_or_404(Run, pk=pk)))


class ReadRunFile(APIView):
    @extend_schema(request=RunFileSerializer, responses=ReadRunFileSerializer)
    def post(self, request: Request) -> Response:
        """Checks a run file, and gives the body that launches it. Nothing is stored."""
        body = RunFileSerializer(data=request.data)
        body.is_valid(raise_exception=True)
        launch, notices = run_files.read_run_file(body.validated_data["yaml"])
        return Response({"launch": launch.body(), "notices": notices})


class WriteRunFile(APIView):
    content_negotiation_class = AnyAccept

    @extend_schema(request=NewRunFileSerializer, responses=YAML)
    def post(self, request: Request) -> HttpResponse:
        """The body of `POST runs/` or `POST sweeps/` as a file for `coppice run`. Nothing is stored."""
        body = validated(NewRunFileSerializer, request.data)
        checkpoint = body["checkpoint"].pk if body.get("checkpoint") else None
        fields = {key: body[key] for key in LAUNCH_FIELDS}
        launch = outlined(**fields, kind=body["kind"], checkpoint=checkpoint, grid=body.get("grid"))
        return run_files.as_download(launch)


class MemoryPlans(APIView):
    @extend_schema(
        request=NewMemoryPlanSerializer,
        responses={200: MemoryPlanningSerializer, 202: MemoryPlanningSerializer},
    )
    def post(self, request: Request) -> Response:
        """Whether a run would fit in memory. While a worker reads the model's config it answers 202: ask again."""
        body = validated(NewMemoryPlanSerializer, request.data)
        if body["kind"] != Run.Kind.TRAINING:
            raise InvalidInput({"kind": "Only a run that trains has a memory plan."})
        assumed = {
            key: body[key] for key in ("prompt_tokens", "image_tokens", "gpu_memory_bytes") if key in body
        }
        planning = plan_run(
            body["config"], body["mix"][0].environment.project_id, cast(User, request.user), **assumed
        )
        return Response(MemoryPlanningSerializer(planning).data, 202 if planning.phase else 200)


class Preflights(mixins.ListModelMixin, Records):
    """Short trials of runs that have not been launched."""

    queryset = services.preflights()
    serializer_class = PreflightSerializer
    filterset_class = ProjectRecordFilters

    @extend_schema(request=LaunchSerializer, responses={201: PreflightSerializer})
    def create(self, request: Request) -> Response:
        """Takes the body of `POST runs/`. Poll until `status` is `succeeded`, `failed` or `stopped`."""
        body = self.body(LaunchSerializer)
        if body["kind"] != Run.Kind.TRAINING:
            raise InvalidInput({"kind": "Only a run that trains has a preflight."})
        return self._shown(
            services.start_preflight(**{key: body[key] for key in LAUNCH_FIELDS}, user=self.user).pk, 201
        )

    @extend_schema(request=None, responses={201: PreflightSerializer})
    @action(["POST"], detail=True)
    def repeat(self, request: Request, pk: int) -> Response:
        """Starts another with the same settings, and each environment as it is now."""
        return self._shown(services.repeat_preflight(self.get_object(), user=self.user).pk, 201)

    @extend_schema(
        request=None, responses={200: PreflightSerializer, 409: OpenApiResponse(description="It has ended.")}
    )
    @action(["POST"], detail=True)
    def stop(self, request: Request, pk: int) -> Response:
        """Ends it, and keeps what it has found."""
        return self._shown(services.stop_preflight(self.get_object()).pk, 200)

    @extend_schema(
        request=None,
        responses={
            200: RunSerializer,
            201: RunSerializer,
            409: OpenApiResponse(description="An environment was edited since."),
        },
    )
    @action(["POST"], detail=True)
    def launch(self, request: Request, pk: int) -> Response:
        """Launches the run that was tried, whatever the verdict. A second request gives the same run, with 200."""
        run, is_new = services.launch_preflighted(self.get_object(), user=self.user)
        run.refresh_from_db()  # It has been placed, or given its place in the queue.
        return Response(RunSerializer(run).data, 201 if is_new else 200)

    def _shown(self, pk: int, status: int) -> Response:
        return Response(PreflightSerializer(services.preflights().get(pk=pk)).data, status)


class SweepFilters(ProjectRecordFilters):
    run = WholeNumber("members__run", help_text="The id of one of its runs.")


class Sweeps(mixins.ListModelMixin, Records):
    """Groups of runs over a grid of settings and seeds."""

    queryset = sweeps.sweeps()
    serializer_class = SweepSerializer
    filterset_class = SweepFilters

    @extend_schema(
        request=NewSweepSerializer,
        parameters=IDEMPOTENCY,
        responses={201: SweepSerializer, 409: KEY_IS_TAKEN},
    )
    def create(self, request: Request) -> Response:
        """Takes the body of `POST runs/` with a `grid`. Unless every run is valid, none is made."""
        if (key := request.headers.get(KEY_HEADER)) is None:
            run, headers = self._launch(), {}
        else:
            fingerprint = request.headers.get(FINGERPRINT_HEADER, fingerprint_of(request.data))
            run, is_new = launch_once(self._launch, key=key, fingerprint=fingerprint, user=self.user)
            require_role(run)  # The user may have left its project since.
            headers = {"Idempotent-Replayed": "false" if is_new else "true"}
        if not (sweep := sweeps.sweeps().filter(members__run=run).first()):
            raise Conflict(f"This {KEY_HEADER} launched run {run.pk}, and no sweep. Send a new key.")
        return Response(SweepSerializer(sweep).data, 201, headers=headers)

    def _launch(self) -> Run:
        """Its first run, which is what a key remembers."""
        return sweeps.launch_sweep(**self.body(NewSweepSerializer), user=self.user).runs.earliest("id")

    @extend_schema(request=SweepChangeSerializer)
    def partial_update(self, request: Request, pk: int) -> Response:
        """Renames it. Its runs keep their names."""
        sweep = self.get_object()
        name = self.body(SweepChangeSerializer).get("name", sweep.name)
        return Response(SweepSerializer(sweeps.rename_sweep(sweep, name)).data)

    @extend_schema(request=None)
    @action(["POST"], detail=True)
    def stop(self, request: Request, pk: int) -> Response:
        """Stops every run that has not ended. A running one saves a checkpoint first."""
        sweeps.stop_sweep(self.get_object())
        return Response(SweepSerializer(self.get_object()).data)

    @extend_schema(responses=SweepResultsSerializer)
    @action(detail=True)
    def results(self, request: Request, pk: int) -> Response:
        """For each variant, the mean and the standard deviation of its rewards over its seeds."""
        variants = sweep_results.variants_of(self.get_object())
        return Response(SweepResultsSerializer({"variants": variants}).data)

    @extend_schema(parameters=[SweepCurvesQuerySerializer], responses=SweepCurvesSerializer)
    @action(detail=True)
    def curves(self, request: Request, pk: int) -> Response:
        """One metric by step: for each variant, its mean and standard deviation over the seeds."""
        sweep, metric = (
            self.get_object(),
            validated(SweepCurvesQuerySerializer, request.query_params)["metric"],
        )
        return Response({"metric": metric, "variants": sweep_results.curves_of(sweep, metric)})
