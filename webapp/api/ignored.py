"""Names, in a `Warning` header, what a request sent and its route never read. Old clients are still served."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from urllib.parse import quote

from django.core.exceptions import RequestDataTooBig, TooManyFieldsSent
from django.http import HttpRequest, HttpResponseBase, QueryDict, RawPostDataException
from rest_framework.request import Empty
from rest_framework.response import Response

MAX_NAMES, MAX_NAME_CHARS = 10, 60


class _WatchedQuery(QueryDict):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.asked_for: set[str] = set()
        super().__init__(*args, **kwargs)

    def __getitem__(self, key: str) -> Any:
        self.asked_for.add(key)
        return super().__getitem__(key)

    def getlist(self, key: str, default: Any = None) -> Any:
        self.asked_for.add(key)
        return super().getlist(key, default)


class IgnoredInput:
    def __init__(self, respond: Callable[[HttpRequest], HttpResponseBase]) -> None:
        self._respond = respond

    def __call__(self, request: HttpRequest) -> HttpResponseBase:
        if not request.path_info.startswith("/api/v1/"):
            return self._respond(request)
        query = _WatchedQuery()
        with suppress(TooManyFieldsSent):  # The route refuses it in its own form.
            query = vars(request)["GET"] = _WatchedQuery(request.GET.urlencode())
        response = self._respond(request)
        if 200 <= response.status_code < 300:
            ignored = [name for name in query if name not in query.asked_for]
            if isinstance(response, Response) and not _has_parsed_body(response):
                ignored += keys_of(request)
            if names := [quote(each[:MAX_NAME_CHARS], errors="replace") for each in ignored[:MAX_NAMES]]:
                response["Warning"] = (
                    f'299 - "Ignored, since this route does not take it: {", ".join(names)}"'
                )
        return response


def _has_parsed_body(response: Response) -> bool:
    """A route that reads its body refuses unknown keys itself."""
    return vars(vars(response)["renderer_context"]["request"])["_data"] is not Empty


def keys_of(request: HttpRequest) -> list[str]:
    with suppress(RawPostDataException, RequestDataTooBig, ValueError, RecursionError):
        if request.content_type == "application/json" and isinstance(body := json.loads(request.body), dict):
            return list(body)
    return []
