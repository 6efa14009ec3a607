"""Whether the database, the broker and a worker are up."""

import redis
from django.contrib.auth.decorators import login_not_required
from django.db import Error as DatabaseError
from django.db import connection
from django.http import HttpRequest, JsonResponse
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_safe
from kombu.exceptions import KombuError

from webapp.broker import broker_is_up
from webapp.celery import app

WORKER_REPLY_SECONDS = 1.0


def database_is_up() -> bool:
    try:
        with connection.cursor() as cursor:
            cursor.execute("SELECT 1")
    except DatabaseError:
        connection.close()
        return False
    return True


def worker_is_up(seconds: float = WORKER_REPLY_SECONDS) -> bool:
    """A worker answers even while all its slots are busy."""
    try:
        with app.connection_for_write() as broker:
            broker.ensure_connection(max_retries=0)
            return bool(app.control.ping(connection=broker, timeout=seconds, limit=1))
    except (KombuError, redis.RedisError, OSError):
        return False


@login_not_required
@require_safe
@never_cache
def healthz(request: HttpRequest) -> JsonResponse:
    parts = {"database": database_is_up(), "broker": broker_is_up()}
    if request.GET.get("worker") != "optional":  # For a web server that must be up before its workers.
        parts["worker"] = parts["broker"] and worker_is_up()
    states = {name: "up" if is_up else "down" for name, is_up in parts.items()}
    return JsonResponse(states, status=200 if all(parts.values()) else 503)
