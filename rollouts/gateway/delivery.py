"""Samples the reply to one request and hands it over. Only a reply that was handed over carries loss."""

import asyncio
import json
import logging

from aiohttp import web

from rollouts.chat.template import TemplateRefusal
from rollouts.errors import ContextFull
from rollouts.gateway.access import RECEIPT_HEADER
from rollouts.gateway.dialect import Dialect
from rollouts.gateway.refusals import BadField, EngineFailed, Refusal, Unauthorized
from rollouts.policy import Exchange, PromptTooLong, is_side_call, undelivered_exchange

KEEP_ALIVE_SECONDS = 5.0
logger = logging.getLogger(__name__)


async def deliver(request: web.Request, dialect: Dialect) -> web.StreamResponse:
    access = dialect.access
    if access.failure:
        raise EngineFailed
    response = web.StreamResponse(headers={"Cache-Control": "no-cache"})
    response.content_type = "text/event-stream" if dialect.streams else "application/json"
    # A task of its own, so that the end of the rollout cancels the sampling and the agent is still told.
    sampling = asyncio.create_task(_sample(dialect))
    access.in_flight.add(sampling)
    sampling.add_done_callback(access.in_flight.discard)
    try:
        # The status waits for the first keep-alive, so that a refusal can still be a plain HTTP error.
        while not sampling.done():
            await asyncio.wait([sampling], timeout=KEEP_ALIVE_SECONDS if dialect.streams else None)
            if not sampling.done():
                await response.prepare(request)
                await response.write(b": keep-alive\n\n")
        result = Unauthorized() if sampling.cancelled() or access.ended else sampling.result()
        if isinstance(result, Exchange):
            await _hand_over(request, response, dialect, result)
        elif response.prepared:
            await response.write_eof(dialect.error_event(result).encode())
        else:
            raise result
    except ConnectionError:
        logger.debug("An agent hung up before its reply.")
    finally:
        sampling.cancel()
    return response


def refusal_for(error: ContextFull | TemplateRefusal, dialect: Dialect) -> Refusal:
    if isinstance(error, TemplateRefusal):
        return BadField("input" if "input" in dialect.body.raw else "messages", str(error))
    window = dialect.access.context_length
    return dialect.overflow(error.tokens if isinstance(error, PromptTooLong) else window, window)


async def _sample(dialect: Dialect) -> Exchange | Refusal:
    access = dialect.access
    try:
        return await undelivered_exchange(
            access.policy, dialect.messages, dialect.tools, stop=dialect.stop, deferred=dialect.deferred_tools
        )
    except (ContextFull, TemplateRefusal) as error:
        refusal = refusal_for(error, dialect)
        # A side call that does not fit says nothing about the conversation that holds the answer.
        if isinstance(error, TemplateRefusal) or not is_side_call(
            access.policy, dialect.messages, dialect.tools
        ):
            access.record_refusal(refusal)
        return refusal
    except Exception as error:
        access.failure = access.failure or error
        return EngineFailed()


async def _hand_over(
    request: web.Request, response: web.StreamResponse, dialect: Dialect, exchange: Exchange
) -> None:
    answer = dialect.answer(exchange)
    payload = ("".join(dialect.events(answer)) if dialect.streams else json.dumps(answer)).encode()
    if not dialect.streams:
        response.content_length = len(payload)
    await response.prepare(request)
    # Set first: an agent may act on the reply, and its rollout end, before the write returns.
    exchange.call.trained = not exchange.side_call
    if receipt := request.headers.get(RECEIPT_HEADER):
        dialect.access.receipts[receipt] = exchange
    try:
        await response.write_eof(payload)
    except BaseException:
        exchange.call.trained = False
        raise
