from typing import Any

from drf_spectacular.utils import OpenApiResponse, extend_schema
from rest_framework.generics import GenericAPIView
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from rollouts.errors import InvalidInput
from webapp.api.json_bodies import BoundedJSONParser
from webapp.api.serializers import validated
from webapp.housekeeping import serializers
from webapp.housekeeping.deleting import Plan, delete
from webapp.housekeeping.freeing import CHOICES, Freeing
from webapp.housekeeping.kinds import KINDS, chosen, relabel_all
from webapp.housekeeping.storage import measure
from webapp.projects.relabelling import relabel

DEPENDED_ON = OpenApiResponse(description="Something depends on it, or is still at work. `detail` names it.")


class Relabels(GenericAPIView[Any]):
    def get_parsers(self) -> list[Any]:
        is_patch = getattr(self.request, "method", "") == "PATCH"
        return [BoundedJSONParser()] if is_patch else super().get_parsers()  # Others may take uploads.

    @extend_schema(request={"application/json": serializers.LabelsSerializer})
    def partial_update(self, request: Request, pk: int) -> Response:
        """Renames, tags, annotates or archives it. What is left out stays."""
        record = relabel(self.get_object(), **validated(serializers.LabelsSerializer, request.data))
        return Response(self.get_serializer(record).data)


class Deletes(GenericAPIView[Any]):
    @extend_schema(responses={204: None, 409: DEPENDED_ON})
    def destroy(self, request: Request, pk: int) -> Response:
        """Deletes it for good, with all that belongs to it. `POST records/delete/` can say first what that is."""
        delete([self.get_object()])
        return Response(status=204)


def _chosen_in(body: dict[str, Any]) -> list[Any]:
    return chosen({kind: body.pop(f"{kind}s") for kind in KINDS if f"{kind}s" in body})


class BulkDelete(APIView):
    @extend_schema(
        request=serializers.BulkDeleteSerializer,
        responses={200: serializers.PlanSerializer, 409: DEPENDED_ON},
    )
    def post(self, request: Request) -> Response:
        """Deletes all of these records or none. `dry_run` only says what would go, and what stands in the way."""
        body = validated(serializers.BulkDeleteSerializer, request.data)
        act = Plan if body["dry_run"] else delete
        plan = act(_chosen_in(body), with_dependants=body["with_dependants"])
        return Response(serializers.PlanSerializer(plan).data)


class BulkEdit(APIView):
    @extend_schema(request=serializers.BulkEditSerializer, responses={204: None})
    def post(self, request: Request) -> Response:
        """Tags, annotates or archives all of these records or none."""
        body = validated(serializers.BulkEditSerializer, request.data)
        records = _chosen_in(body)
        if not body:
            raise InvalidInput({"": "Say what is to change: tags, add_tags, remove_tags, notes or archived."})
        relabel_all(records, **body)
        return Response(status=204)


class Storage(APIView):
    @extend_schema(parameters=[serializers.StorageQuerySerializer], responses=serializers.StorageSerializer)
    def get(self, request: Request) -> Response:
        """What takes the space in your projects."""
        query = validated(serializers.StorageQuerySerializer, request.query_params)
        return Response(serializers.StorageSerializer(measure(query["project"])).data)


class FreeSpace(APIView):
    @extend_schema(
        request=serializers.FreeSerializer, responses={200: serializers.FreedSerializer, 409: DEPENDED_ON}
    )
    def post(self, request: Request) -> Response:
        """Deletes the parts of these runs that you choose. Their curves, rollouts and final models stay."""
        body = validated(serializers.FreeSerializer, request.data)
        if not (choices := [each for each in CHOICES if body[each]]):
            raise InvalidInput({"": f"Choose at least one of {', '.join(CHOICES)}."})
        freeing = Freeing(chosen({"run": body["runs"]}))
        freed = {
            "size_bytes": (freeing.size_of if body["dry_run"] else freeing.free)(choices),
            "unresumable": freeing.unresumable if body["optimizer_state"] else [],
            "skipped": freeing.skipped,
        }
        return Response(serializers.FreedSerializer(freed).data)
