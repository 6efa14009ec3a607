"""The websocket routes, and the login that all of them need."""

import re
from typing import Any

from channels.db import database_sync_to_async
from channels.routing import URLRouter
from django.conf import settings
from django.contrib import auth
from django.contrib.sessions.backends.db import SessionStore
from django.http import HttpRequest, parse_cookie
from django.http.request import split_domain_port, validate_host
from django.urls import re_path

from webapp.accounts.authentication import bearer_secret
from webapp.accounts.services import valid_token
from webapp.api.revocation import Revocations
from webapp.projects.guard import may_open
from webapp.runs.consumers import RunEvents
from webapp.runs.models import Run

RUN_EVENTS = r"^ws/runs/(?P<run_id>[0-9]{1,18})/$"


async def refuse(scope: Any, receive: Any, send: Any) -> None:
    """Answers the handshake with 403. Channels' own denier would connect to the broker to do so."""
    await receive()
    await send({"type": "websocket.close"})


routes: list[Any] = [
    re_path(RUN_EVENTS, RunEvents.as_asgi()),  # type: ignore[arg-type]
    re_path("", refuse),  # type: ignore[arg-type]
]
router: Any = URLRouter(routes)
revocations = Revocations()


async def websocket_application(scope: Any, receive: Any, send: Any) -> None:
    headers = {name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]}

    def admitted() -> Any:
        user = _user_of(headers)
        return user if user and may_open(user, scope["path"]) and _exists(scope["path"]) else None

    if not (user := await database_sync_to_async(admitted)()):
        return await refuse(scope, receive, send)
    await revocations.serve(router({**scope, "user": user}, receive, send), send, is_allowed=admitted)


def _exists(path: str) -> bool:
    """An administrator may open any run, and so would go on waiting for one that has been deleted."""
    found = re.match(RUN_EVENTS, path.removeprefix("/"))
    return bool(found and Run.objects.filter(pk=found["run_id"]).exists())


def _user_of(headers: dict[str, str]) -> Any:
    if "authorization" in headers:
        token = valid_token(bearer_secret(headers["authorization"]))
        return token and token.user
    request = HttpRequest()
    request.session = SessionStore(parse_cookie(headers.get("cookie", "")).get(settings.SESSION_COOKIE_NAME))
    user = auth.get_user(request)
    return user if user.is_authenticated and _is_same_origin(headers) else None


def _is_same_origin(headers: dict[str, str]) -> bool:
    """A browser sends the cookie on behalf of any page, and always says whose page it is.

    The port counts too: a page on another port of the same host is another program's.
    """
    host, origin = headers.get("host", ""), headers.get("origin")
    if not validate_host(split_domain_port(host)[0], settings.ALLOWED_HOSTS):
        return False
    return origin in (None, f"https://{host}") or (
        origin == f"http://{host}" and not settings.SESSION_COOKIE_SECURE
    )
