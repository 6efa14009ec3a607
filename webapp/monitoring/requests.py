"""Gives each request an id, and counts, times and logs it."""

import logging
import re
import secrets
import time
from collections.abc import Callable
from http import HTTPMethod

from django.http import HttpRequest, HttpResponse, HttpResponseBase
from prometheus_client import Counter, Histogram

from webapp.database import DISK_FULL, is_disk_full
from webapp.monitoring import logs

logger = logging.getLogger(__name__)
ID_HEADER = "X-Request-ID"
PROXYS_ID = re.compile(r"[A-Za-z0-9_-]{8,64}")

REQUESTS = Counter("coppice_http_requests", "Requests answered.", ["method", "route", "status"])
LATENCY = Histogram(
    "coppice_http_request_seconds",
    "Time until a response began.",
    ["route"],
    buckets=(0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60),
)


class RequestRecorder:
    def __init__(self, respond: Callable[[HttpRequest], HttpResponseBase]) -> None:
        self._respond = respond

    def __call__(self, request: HttpRequest) -> HttpResponseBase:
        given, began = request.headers.get(ID_HEADER, ""), time.perf_counter()
        request_id = vars(request)["id"] = given if PROXYS_ID.fullmatch(given) else secrets.token_hex(8)
        with logs.about(request=request_id):
            response = self._respond(request)
            _record(request, response.status_code, time.perf_counter() - began)
        response[ID_HEADER] = request_id
        return response

    def process_exception(self, request: HttpRequest, error: Exception) -> HttpResponse | None:
        """Plain text, since a page may need the database."""
        return HttpResponse(DISK_FULL, "text/plain", status=503) if is_disk_full(error) else None


def _record(request: HttpRequest, status: int, seconds: float) -> None:
    # Nothing that a client chooses becomes a label, or anyone could fill the memory with series.
    method = request.method if request.method in HTTPMethod.__members__ else "other"
    route = f"/{request.resolver_match.route}" if request.resolver_match else "other"
    REQUESTS.labels(method, route, status).inc()
    LATENCY.labels(route).observe(seconds)
    with logs.about(status=status, seconds=round(seconds, 4), address=request.META.get("REMOTE_ADDR")):
        logger.info("%s %s", method, request.get_full_path().partition("?")[0])
