"""The gateway's routes, and how a request names its rollout."""

import asyncio
import functools

from aiohttp import web
from aiohttp.typedefs import Handler

from rollouts.chat.json_values import read_json
from rollouts.chat.template import TemplateRefusal
from rollouts.errors import ContextFull
from rollouts.gateway.access import MODEL, Access, Accesses
from rollouts.gateway.anthropic_messages import AnthropicMessages
from rollouts.gateway.chat_completions import ChatCompletions
from rollouts.gateway.delivery import deliver, refusal_for
from rollouts.gateway.dialect import Dialect
from rollouts.gateway.fields import Fields, Json
from rollouts.gateway.refusals import BadField, Refusal, Unauthorized
from rollouts.gateway.responses import Responses
from rollouts.images.content import is_image_part
from rollouts.images.references import references_in
from rollouts.policy import count_prompt_tokens

MAX_BODY_BYTES = 64 * 2**20
MAX_IMAGES = 256
_ACCESSES = web.AppKey("accesses", Accesses)
_DIALECTS: dict[str, type[Dialect]] = {
    "chat/completions": ChatCompletions,
    "responses": Responses,
    "messages": AnthropicMessages,
}
_LISTED_MODEL = {
    "id": MODEL,
    **{"object": "model", "created": 0, "owned_by": "coppice"},  # For OpenAI's clients.
    **{"type": "model", "created_at": "1970-01-01T00:00:00Z", "display_name": MODEL},  # For Anthropic's.
}


def application(accesses: Accesses) -> web.Application:
    app = web.Application(client_max_size=MAX_BODY_BYTES, middlewares=[_shape_errors])
    app[_ACCESSES] = accesses
    for rollout in ("", "/rollouts/{rollout}", "/ng-rollout/{rollout}"):
        # Anthropic's clients add /v1 to their base URL, which may end in it already.
        for base in (f"{rollout}/v1", f"{rollout}/v1/v1"):
            for path, dialect in _DIALECTS.items():
                app.router.add_post(f"{base}/{path}", functools.partial(_generate, dialect))
            app.router.add_post(f"{base}/messages/count_tokens", _count_tokens)
            app.router.add_get(f"{base}/models", _list_models)
            app.router.add_get(f"{base}/models/{{model:.+}}", _show_model)
    return app


async def _generate(dialect: type[Dialect], request: web.Request) -> web.StreamResponse:
    body, access = await _admit(request)
    try:
        parsed = await _parsed(dialect, request, body, access)
    except BadField as refusal:
        access.record_refusal(refusal)
        raise
    return await deliver(request, parsed)


async def _parsed(dialect: type[Dialect], request: web.Request, body: Fields, access: Access) -> Dialect:
    if b"image" not in await request.read():
        return dialect(body, access)
    conversation = [body.raw.get("messages"), body.raw.get("input")]
    if (count := len(list(references_in(conversation, is_image_part)))) > MAX_IMAGES:
        raise BadField("body", f"It has {count} images, and the limit is {MAX_IMAGES}.")
    return await asyncio.to_thread(dialect, body, access)  # Decoding them would stall every other rollout.


async def _count_tokens(request: web.Request) -> web.Response:
    dialect = await _parsed(AnthropicMessages, request, *await _admit(request))
    try:
        tokens = await count_prompt_tokens(dialect.access.policy, dialect.messages, dialect.tools)
    except (ContextFull, TemplateRefusal) as error:
        raise refusal_for(error, dialect) from None
    return web.json_response({"input_tokens": tokens})


async def _list_models(request: web.Request) -> web.Response:
    page = {"has_more": False, "first_id": MODEL, "last_id": MODEL}
    return web.json_response({"object": "list", "data": [_model_card(request)], **page})


async def _show_model(request: web.Request) -> web.Response:
    """Every name reaches the same model, so every name is found."""
    return web.json_response({**_model_card(request), "id": request.match_info["model"]})


def _model_card(request: web.Request) -> Json:
    """With the context length under vLLM's name and Anthropic's, if the request names a rollout."""
    access = _addressed(request, _accepted_key(request))
    return _LISTED_MODEL | dict.fromkeys(
        ("max_model_len", "max_input_tokens"), access and access.context_length
    )


def _addressed(request: web.Request, key: str) -> Access | None:
    accesses, rollout = request.app[_ACCESSES], request.match_info.get("rollout")
    return accesses.find(rollout, key) if rollout else accesses.owning(key)


async def _admit(request: web.Request) -> tuple[Fields, Access]:
    key = _accepted_key(request)  # Before the body, so that a stranger cannot make us read one.
    access = _addressed(request, key)
    try:
        body = await _read_body(request)
    except BadField as refusal:
        if access:
            access.record_refusal(refusal)
        raise
    access = access or request.app[_ACCESSES].find(_named_rollout(body), key)
    if access is None or access.ended:
        raise Unauthorized(
            "The request names no open rollout. With the shared key, put the rollout's id in the URL, "
            "in metadata.rollout_id or in user."
        )
    return body, access


async def _read_body(request: web.Request) -> Fields:
    try:
        return Fields(read_json(await request.read()))
    except (ValueError, web.RequestPayloadError) as error:
        raise BadField("body", f"This is not valid JSON: {error}.") from None


def _accepted_key(request: web.Request) -> str:
    """A client may send both headers, one of them with a key that was meant for another service."""
    accesses, rollout = request.app[_ACCESSES], request.match_info.get("rollout")
    bearer = request.headers.get("Authorization", "").partition(" ")[2].strip()
    for key in (bearer, request.headers.get("x-api-key", "")):
        if accesses.find(rollout, key) if rollout else accesses.owning(key) or accesses.is_shared(key):
            return key
    raise Unauthorized


def _named_rollout(body: Fields) -> str:
    metadata = body.object("metadata")
    return (
        metadata.get("rollout_id", str, "") or body.get("user", str, "") or metadata.get("user_id", str, "")
    )


@web.middleware
async def _shape_errors(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except Refusal as raised:
        refusal = raised
    except web.HTTPRequestEntityTooLarge:
        refusal = Refusal(
            413, "request_too_large", f"A request may have {MAX_BODY_BYTES // 2**20} MiB at most."
        )
    except web.HTTPClientError as error:
        served = ", ".join(f"POST /v1/{path}" for path in _DIALECTS)
        refusal = Refusal(
            error.status, "unknown_url", f"There is no such route. The gateway serves {served}."
        )
    anthropic = "/v1/messages" in request.path or "anthropic-version" in request.headers
    return web.json_response(
        (AnthropicMessages if anthropic else Dialect).error(refusal), status=refusal.status
    )
