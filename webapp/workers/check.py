"""A container's health check: `python -m webapp.workers.check NAME` exits with 0 while that worker can take work."""

import os
import sys

import django
import redis
from django.db import Error as DatabaseError
from kombu.exceptions import KombuError

REPLY_SECONDS = 5


def complaint(name: str) -> str | None:
    """Reports and wake-ups are served by different threads, so either can stop without the other."""
    from webapp.celery import app
    from webapp.workers.models import Worker

    try:
        worker = Worker.objects.filter(name=name).first()
    except DatabaseError as error:
        return f"The database does not answer: {error}"
    if not (worker and worker.is_up):
        return f"No worker named '{name}' is reporting to the database."
    try:
        with app.connection_for_write() as broker:
            broker.ensure_connection(max_retries=0)
            replies = app.control.ping([f"coppice@{name}"], connection=broker, timeout=REPLY_SECONDS)
    except (KombuError, redis.RedisError, OSError) as error:
        return f"The broker does not answer: {error}"
    return None if replies else f"The worker '{name}' does not answer through the broker."


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit("Usage: python -m webapp.workers.check NAME")
    os.environ["DJANGO_SETTINGS_MODULE"] = "webapp.settings"
    django.setup()
    sys.exit(complaint(sys.argv[1]))
