"""Claims a delivery, posts it, and records how that went. No lock is held while a receiver answers."""

import asyncio
import ssl
import time
from datetime import timedelta

import httpx
from django.db import transaction
from django.db.models import QuerySet
from django.db.models.functions import Now
from django.utils import timezone

from rollouts.errors import CoppiceError, InvalidInput
from webapp.automation.models import Delivery
from webapp.automation.webhooks.hosts import allowed_url
from webapp.automation.webhooks.signing import signed_headers
from webapp.environments.encryption import decrypt
from webapp.fields import storable

DEADLINE_SECONDS = 10
RETRY_SECONDS = (5, 60, 300, 1800, 7200, 18_000, 36_000)
MAX_TRIES = len(RETRY_SECONDS) + 1
CLAIM = timedelta(minutes=1)
"""After this long, a delivery whose sender has died is due again."""
ATTEMPTS_KEPT = 30


def due_deliveries() -> QuerySet[Delivery]:
    return Delivery.objects.filter(status=Delivery.Status.PENDING, next_attempt_at__lte=Now())


def send_next(webhook_id: int) -> bool:
    """Makes one attempt at the webhook's oldest due delivery. False if there is none."""
    if not (delivery := _claim(webhook_id)):
        return False
    at, began = timezone.now(), time.monotonic()
    code, error = _attempt(delivery)
    seconds = round(time.monotonic() - began, 3)
    _record(delivery, {"at": at.isoformat(), "seconds": seconds, "status_code": code, "error": error})
    return True


@transaction.atomic
def _claim(webhook_id: int) -> Delivery | None:
    due = due_deliveries().filter(webhook=webhook_id).select_related("webhook").order_by("id")
    if delivery := due.select_for_update(skip_locked=True, of=["self"]).first():
        Delivery.objects.filter(pk=delivery.pk).update(next_attempt_at=Now() + CLAIM)
    return delivery


def _attempt(delivery: Delivery) -> tuple[int | None, str]:
    """The receiver's status code if it gave one, and what went wrong if anything did."""
    try:
        url = allowed_url(delivery.webhook.url)  # The list may have changed since it was saved.
        secret = decrypt(delivery.webhook.sealed_secret, "The secret")
    except InvalidInput as error:
        return None, error.problems["url"]
    except CoppiceError:
        return (
            None,
            "The secret was sealed under another COPPICE_ENCRYPTION_KEY. Restore it, or replace the secret.",
        )
    headers = signed_headers(secret, delivery.message_id, int(time.time()), delivery.body)
    try:
        code = asyncio.run(_post(url, headers, delivery.body))
    except TimeoutError:
        return None, f"There was no answer within {DEADLINE_SECONDS:g} seconds."
    except (httpx.HTTPError, httpx.InvalidURL, OSError, ValueError) as error:
        return None, storable(f"The request failed: {str(error)[:300] or type(error).__name__}")
    if httpx.codes.is_success(code):
        return code, ""
    if httpx.codes.is_redirect(code):
        return code, f"It answered {code}. Redirects are not followed: give the final URL."
    return code, f"It answered {code}{', so the webhook was turned off' if code == httpx.codes.GONE else ''}."


async def _post(url: httpx.URL, headers: dict[str, str], body: str) -> int:
    """One deadline covers it all, since httpx's own start again with every byte. The reply is never read."""
    headers = {**headers, "content-type": "application/json", "user-agent": "Coppice"}
    async with (
        httpx.AsyncClient(verify=ssl.create_default_context(), trust_env=False, timeout=None) as client,
        asyncio.timeout(DEADLINE_SECONDS),
        client.stream("POST", url, headers=headers, content=body, follow_redirects=False) as response,
    ):
        return response.status_code


@transaction.atomic
def _record(claimed: Delivery, attempt: dict[str, object]) -> None:
    if attempt["status_code"] == httpx.codes.GONE:
        claimed.webhook.turn_off("Its receiver answered 410 Gone.")
    if not (delivery := Delivery.objects.select_for_update().filter(pk=claimed.pk).first()):
        return  # Its webhook was deleted meanwhile.
    delivery.attempts = [*delivery.attempts, attempt][-ATTEMPTS_KEPT:]
    delivery.tries_left = max(delivery.tries_left - 1, 0)
    if not attempt["error"]:
        delivery.status, delivery.tries_left, delivery.next_attempt_at = Delivery.Status.SUCCEEDED, 0, None
    elif delivery.tries_left:
        delivery.next_attempt_at = Now() + timedelta(seconds=RETRY_SECONDS[-delivery.tries_left])
    elif delivery.status == Delivery.Status.PENDING:
        delivery.status, delivery.next_attempt_at = Delivery.Status.FAILED, None
    delivery.save(update_fields=["attempts", "tries_left", "status", "next_attempt_at"])
