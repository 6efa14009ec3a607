"""Wakes a run's viewers when it has new events.

A wake-up carries nothing: viewers read the events from Postgres, and poll in case a wake-up is lost.
"""

import asyncio
import logging

from asgiref.sync import async_to_sync
from channels.layers import get_channel_layer
from django.db import transaction

logger = logging.getLogger(__name__)
WAKE_SECONDS = 2


def viewers_group(run_id: int) -> str:
    """The channel-layer group that gets `{"type": "wake"}` after each commit of events."""
    return f"run.{run_id}"


def wake_viewers(run_id: int) -> None:
    """Once the transaction commits."""
    transaction.on_commit(lambda: async_to_sync(_wake)(run_id))


async def _wake(run_id: int) -> None:
    try:
        async with asyncio.timeout(WAKE_SECONDS):
            if layer := get_channel_layer():
                await layer.group_send(viewers_group(run_id), {"type": "wake"})
    except Exception as error:  # Whatever ails the broker must not stop a run.
        logger.warning("Viewers of run %s could not be woken: %r", run_id, error)
