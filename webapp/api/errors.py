"""Errors as responses: `{"dotted.field": ["message"]}` for bad input, else `{"detail": "message"}`."""

from typing import Any

from django.conf import settings
from django.core.exceptions import RequestDataTooBig, SuspiciousOperation
from django.db import OperationalError
from rest_framework.exceptions import ParseError
from rest_framework.response import Response
from rest_framework.views import exception_handler

from rollouts.errors import InvalidInput, TooLarge
from webapp.api.body_limit import too_large
from webapp.database import describe_outage
from webapp.errors import Conflict, NeedsCodePermission

WHOLE_BODY = "body"
STATUSES = {TooLarge: 413, NeedsCodePermission: 403, InvalidInput: 400}


def error_response(error: Exception, context: dict[str, Any]) -> Response | None:
    match error:
        case InvalidInput():
            problems = {field or WHOLE_BODY: [text] for field, text in error.problems.items()}
            statuses = (status for kind, status in STATUSES.items() if isinstance(error, kind))
            return Response(problems, next(statuses))
        case RequestDataTooBig():
            return Response({WHOLE_BODY: [too_large("body", settings.DATA_UPLOAD_MAX_MEMORY_SIZE)]}, 413)
        case ParseError() | SuspiciousOperation():
            return Response({WHOLE_BODY: [str(error)]}, 400)
        case Conflict():
            return Response({"detail": str(error)}, 409)
        case OperationalError():
            return Response({"detail": describe_outage(error)}, 503)
    return exception_handler(error, context)
