"""Direct questions to the broker. Unlike Celery's own connections, these give up at once."""

import redis
from django.conf import settings

ANSWER_SECONDS = 2


def broker_client() -> redis.Redis:
    return redis.Redis.from_url(
        settings.REDIS_URL, socket_connect_timeout=ANSWER_SECONDS, socket_timeout=ANSWER_SECONDS, retry=None
    )


def broker_is_up() -> bool:
    try:
        with broker_client() as client:
            return bool(client.ping())
    except redis.RedisError:
        return False
