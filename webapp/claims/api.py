import asyncio
import functools
import json
import time
from typing import Any, cast

from django.db import Error, connection
from django.shortcuts import get_object_or_404
from drf_spectacular.utils import OpenApiResponse, extend_schema
from rest_framework import serializers
from rest_framework.exceptions import APIException, NotFound
from rest_framework.request import Request
from rest_framework.views import APIView

from rollouts.errors import InvalidInput, TooLarge
from rollouts.rewards.python_host import MAX_REWARD
from webapp.accounts.models import User
from webapp.api.serializers import Body, json_field, validated
from webapp.claims import requests, wire
from webapp.claims.handler import Answer, Deferred
from webapp.claims.relay import base_path
from webapp.claims.wire import BEAT_SECONDS, ClaimId
from webapp.errors import Conflict
from webapp.jobs.models import ENDED
from webapp.projects.guard import admit
from webapp.projects.scope import Visit, current_visit
from webapp.runs.models import Run

MAX_TURNS = 10_000
MAX_INFO_BYTES = 2**20
RUN_HAS_ENDED = "The run has ended."
WITHDRAWN = "This claim has lapsed, or its run was paused, restarted or ended. Its task is offered again."
GONE = OpenApiResponse(description=WITHDRAWN)


class Gone(APIException):
    status_code = 410


class ClaimSerializer(serializers.Serializer[Any]):
    id = serializers.CharField()
    task = json_field(
        {"type": "object"}, help_text="The dataset's row, less its hidden columns. An image is a `data:` URL."
    )
    messages = json_field(
        {"type": "array", "items": {"type": "object"}},
        help_text="Its prompt, if it has one, with images as OpenAI's `image_url` parts.",
    )
    base_url = serializers.CharField(
        help_text="For an OpenAI or Anthropic client. It is this rollout's alone."
    )
    api_key = serializers.CharField(help_text="It opens that URL and nothing else.")
    model = serializers.CharField()
    environment = serializers.CharField(help_text="Its name, for a run that mixes several.")
    seed = serializers.IntegerField(help_text="The same for all rollouts of a group.")
    held_out = serializers.BooleanField(help_text="Whether it belongs to an evaluation.")
    claim_seconds = serializers.FloatField(help_text="It lapses this long after a model call or renewal.")


def _reward(**options: Any) -> serializers.FloatField:
    return serializers.FloatField(min_value=-MAX_REWARD, max_value=MAX_REWARD, allow_null=True, **options)


def _per_turn(child: Any, meaning: str) -> serializers.ListField:
    options: dict[str, Any] = {"required": False, "allow_null": True, "max_length": MAX_TURNS}
    return serializers.ListField(child=child, help_text=meaning, **options)


class FinishSerializer(Body):
    reward = _reward(required=False, help_text="Null leaves the rollout to the environment's other rewards.")
    turn_rewards = _per_turn(_reward(), "One for each reply of the model. They are added to `reward`.")
    turn_states = _per_turn(
        serializers.CharField(allow_null=True, allow_blank=True, trim_whitespace=False, max_length=1000),
        "Likewise, the state in which each turn began, for `credit: turn`.",
    )
    info = json_field(
        {"type": "object"}, required=False, allow_null=True, help_text="Stored, and shown to rewards."
    )
    error = json_field(
        {"type": "string"},
        required=False,
        allow_null=True,
        help_text="A fault that is not the model's. It is played again.",
    )

    given_back = serializers.BooleanField(
        required=False,
        help_text="With `error`: the agent is leaving, so this uses none of the rollout's retries.",
    )

    def validate(self, data: dict[str, Any]) -> dict[str, Any]:
        info, error = data.get("info"), data.get("error")
        if not isinstance(info, dict | None):
            raise InvalidInput({"info": "It must be an object."})
        if len(json.dumps(info)) > MAX_INFO_BYTES:
            raise TooLarge({"info": f"It is larger than the limit of {MAX_INFO_BYTES // 2**20} MiB."})
        if error is not None:
            if data.get("reward") is not None or data.get("turn_rewards"):
                raise InvalidInput({"error": "Give a reward or an error, not both."})
            if not isinstance(error, str):
                raise InvalidInput({"error": "It must be text."})
            return {"error": error or "an error", "given_back": data.get("given_back", False)}
        if data.get("given_back"):
            raise InvalidInput({"given_back": "It needs an error, which says why."})
        if "reward" not in data and not data.get("turn_rewards"):
            raise InvalidInput({"reward": "Give a reward, or an error."})
        return data


class ClaimStatusSerializer(serializers.Serializer[Any]):
    status = serializers.CharField(help_text="`finished` or `renewed`.")


class Claims(APIView):
    @extend_schema(
        request=None,
        responses={
            201: ClaimSerializer,
            204: OpenApiResponse(description="Nothing to do now, or the run is queued or paused. Ask again."),
            409: OpenApiResponse(description="The run has no `external` environment."),
            410: OpenApiResponse(description=RUN_HAS_ENDED),
        },
    )
    def post(self, request: Request, pk: int) -> Deferred:
        """Claims one rollout for your own agent to play. It waits up to 30 seconds for one."""
        run = get_object_or_404(Run.objects.only("status"), pk=pk)
        if run.has_ended:
            raise Gone(RUN_HAS_ENDED)
        if not run.has_external_agents:
            raise Conflict("This run plays its own episodes. Only the provider 'external' offers them.")
        origin = request.build_absolute_uri("/").removesuffix("/")

        async def answer() -> Answer:
            if fields := await requests.wait_for_claim(pk, lambda: _has_ended(pk)):
                claim = cast(ClaimId, ClaimId.parse(fields["id"]))
                return 201, fields | {"base_url": origin + base_path(claim), "api_key": claim.key}
            return (410, {"detail": RUN_HAS_ENDED}) if await _has_ended(pk) else (204, None)

        return Deferred(answer)


async def _has_ended(run: int) -> bool:
    return await asyncio.shield(_shared_look(run, int(time.monotonic() / BEAT_SECONDS)))


@functools.lru_cache(maxsize=1024)
def _shared_look(run: int, _period: int) -> asyncio.Task[bool]:
    """One query for all the agents that wait on a run."""

    def look() -> bool:
        try:
            return not Run.objects.filter(pk=run).exclude(status__in=ENDED).exists()
        except Error:
            return False
        finally:
            connection.close()

    return asyncio.create_task(asyncio.to_thread(look))


class ClaimView(APIView):
    def claim(self) -> ClaimId:
        """Its id names its run, in whose project the user must be a member."""
        if not (claim := ClaimId.parse(self.kwargs["claim"])):
            raise NotFound("There is no such claim.")
        visit, user = cast(Visit, current_visit()), cast(User, self.request.user)
        admit(visit, user, "runs/ID/claims/", {"pk": claim.run}, writes=True)
        return claim

    def asking(self, claim: ClaimId, verb: str, status: str, **fields: Any) -> Deferred:
        async def answer() -> Answer:
            found = await requests.ask(claim, verb, **fields)
            if problems := found.get("problems"):
                return 400, {field: [text] for field, text in problems.items()}
            return (410, {"detail": WITHDRAWN}) if found == wire.ENDED else (200, {"status": status})

        return Deferred(answer)


class Finish(ClaimView):
    @extend_schema(request=FinishSerializer, responses={200: ClaimStatusSerializer, 410: GONE})
    def post(self, request: Request, claim: str) -> Deferred:
        """Ends the episode. If it is sent again, the first one stands."""
        return self.asking(
            self.claim(), "finish", "finished", verdict=validated(FinishSerializer, request.data)
        )


class Renew(ClaimView):
    @extend_schema(request=None, responses={200: ClaimStatusSerializer, 410: GONE})
    def post(self, request: Request, claim: str) -> Deferred:
        """Keeps the claim for another `claim_seconds`, as a model call does."""
        return self.asking(self.claim(), "renew", "renewed")
