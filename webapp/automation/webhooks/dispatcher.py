"""The threads that deliver webhooks. The sweeper starts them, and never waits for them.

Each webhook has a thread of its own while it has mail, so a slow receiver delays only its own messages.
"""

import logging
import threading
from collections.abc import Callable
from datetime import timedelta
from functools import partial

from django.conf import settings
from django.db import connection
from django.db.models.functions import Now

from webapp.automation.models import Delivery
from webapp.automation.webhooks.collecting import collect
from webapp.automation.webhooks.sending import due_deliveries, send_next

logger = logging.getLogger(__name__)
LOG_KEPT = timedelta(days=30)


def start_round() -> None:
    """A process that was given no hosts leaves the deliveries to those that were."""
    if settings.WEBHOOK_HOSTS:
        _start("webhooks", _round)


def _round() -> None:
    try:
        collect()
    finally:
        for webhook_id in due_deliveries().values_list("webhook", flat=True).distinct():
            _start(f"webhooks-{webhook_id}", partial(_send_all, webhook_id))
    Delivery.objects.filter(created_at__lt=Now() - LOG_KEPT).exclude(status=Delivery.Status.PENDING).delete()


def _send_all(webhook_id: int) -> None:
    while send_next(webhook_id):
        pass


def _start(name: str, work: Callable[[], None]) -> None:
    """Unless the last thread of this name is still at work."""

    def guarded() -> None:
        try:
            work()
        except Exception:  # All that it had yet to do is still in Postgres, for the next round.
            logger.exception("Webhooks could not be delivered")
        finally:
            connection.close()

    if all(thread.name != name for thread in threading.enumerate()):
        threading.Thread(target=guarded, name=name, daemon=True).start()
