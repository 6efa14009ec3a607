"""What an endpoint's subprocess does."""

import asyncio
import contextlib
import json
import time
from typing import Any

import redis.asyncio
from django.conf import settings

from trainer.config import RunConfig
from trainer.jobs.serving import ServedModels, open_served
from webapp.broker import ANSWER_SECONDS
from webapp.execution.cores import share_the_machine
from webapp.execution.secrets import Secrets
from webapp.jobs.database_thread import in_database_thread
from webapp.jobs.lease import Lease
from webapp.serving.models import Endpoint
from webapp.serving.relay import MAX_WAITING, REPLY_SECONDS, requests_key

UNCLAIMED_SECONDS = 60


def perform(lease: Lease[Endpoint], secrets: Secrets) -> bool:
    endpoint = Endpoint.objects.select_related("checkpoint__run").get(pk=lease.job_id)
    share_the_machine(endpoint)
    lease.update(phase="Loading the model")
    asyncio.run(_serve(endpoint, lease))
    return True


async def _serve(endpoint: Endpoint, lease: Lease[Endpoint]) -> None:
    """Until it has been idle for long enough. SIGTERM simply ends the process."""
    config = RunConfig.model_validate(endpoint.checkpoint.run.config)
    broker = redis.asyncio.Redis.from_url(
        settings.REDIS_URL,
        socket_connect_timeout=ANSWER_SECONDS,
        socket_timeout=5 * ANSWER_SECONDS,
        max_connections=2 * MAX_WAITING,
    )
    answering: set[asyncio.Task[None]] = set()
    async with open_served(config, endpoint.checkpoint.path) as models, broker, asyncio.TaskGroup() as tasks:
        await in_database_thread(lease.update)(phase="Serving", loaded_attempt=lease.attempt)
        busy_at = time.monotonic()
        while not await _has_idled_out(lease, time.monotonic() - busy_at):
            if len(answering) >= MAX_WAITING:
                await asyncio.wait(answering, return_when=asyncio.FIRST_COMPLETED)
            if request := await _next_request(broker, endpoint):
                answering.add(task := tasks.create_task(_answer(models, request, broker)))
                task.add_done_callback(answering.discard)
            if answering:
                busy_at = time.monotonic()


async def _has_idled_out(lease: Lease[Endpoint], seconds: float) -> bool:
    return (
        seconds >= 60
        and await in_database_thread(
            Endpoint.objects.filter(pk=lease.job_id, idle_minutes__lte=seconds // 60).exists
        )()
    )


async def _next_request(broker: Any, endpoint: Endpoint) -> dict[str, Any] | None:
    try:
        found = await broker.blpop([requests_key(endpoint.pk)], ANSWER_SECONDS)
    except redis.RedisError:
        await asyncio.sleep(ANSWER_SECONDS)
        return None
    return dict(json.loads(found[1])) if found else None


async def _answer(models: ServedModels, request: dict[str, Any], broker: Any) -> None:
    """Whoever asked has given up by the deadline, or has been told that the broker is down."""
    with contextlib.suppress(TimeoutError, redis.RedisError):
        async with asyncio.timeout(REPLY_SECONDS):
            answer, key = await models.answer(request["route"], request["body"]), request["reply_to"]
            await broker.pipeline().rpush(key, json.dumps(answer)).expire(key, UNCLAIMED_SECONDS).execute()
