"""An endpoint's own routes, which answer and refuse as OpenAI's do."""

from typing import Any

from django.http import HttpResponse
from django.shortcuts import get_object_or_404
from drf_spectacular.types import OpenApiTypes
from drf_spectacular.utils import extend_schema
from rest_framework.request import Request
from rest_framework.response import Response
from rest_framework.views import APIView

from rollouts.gateway.refusals import Refusal
from webapp.api.downloads import AnyAccept
from webapp.serving.models import Endpoint
from webapp.serving.relay import ask


class OpenAiView(APIView):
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
