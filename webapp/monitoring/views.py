import redis
from django.conf import settings
from django.contrib.auth.decorators import login_not_required
from django.db import OperationalError
from django.http import HttpRequest, HttpResponse, JsonResponse
from django.utils.crypto import constant_time_compare
from django.views.decorators.cache import never_cache
from django.views.decorators.http import require_safe
from kombu.exceptions import KombuError
from prometheus_client import CONTENT_TYPE_LATEST, REGISTRY, disable_created_metrics, generate_latest

from webapp.accounts.authentication import bearer_secret
from webapp.accounts.services import valid_token
from webapp.broker import broker_is_up
from webapp.celery import app
from webapp.database import database_state, describe_outage
from webapp.monitoring.instance import InstanceCollector

HOW_TO_ASK = "Send COPPICE_METRICS_TOKEN, or an administrator's API token, as 'Authorization: Bearer TOKEN'."
WORKER_REPLY_SECONDS = 1.0

disable_created_metrics()


@login_not_required
@require_safe
@never_cache
def metrics(request: HttpRequest) -> HttpResponse:
    secret = bearer_secret(request.headers.get("Authorization", ""))
    if not (settings.METRICS_TOKEN and constant_time_compare(secret, settings.METRICS_TOKEN)):
        try:
            token = valid_token(secret)
        except OperationalError as error:
            return JsonResponse({"detail": describe_outage(error)}, status=503)
        if token is None:
            return JsonResponse({"detail": HOW_TO_ASK}, status=401, headers={"WWW-Authenticate": "Bearer"})
        if not token.user.is_superuser:
            return JsonResponse({"detail": HOW_TO_ASK}, status=403)
    text = generate_latest(InstanceCollector()) + generate_latest(REGISTRY)
    return HttpResponse(text, content_type=CONTENT_TYPE_LATEST)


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
    parts = {"broker": broker_is_up()}
    if request.GET.get("worker") != "optional":  # For a web server that must be up before its workers.
        parts["worker"] = parts["broker"] and worker_is_up()
    states = {
        "database": database_state(),
        **{name: "up" if is_up else "down" for name, is_up in parts.items()},
    }
    return JsonResponse(states, status=200 if set(states.values()) == {"up"} else 503)
