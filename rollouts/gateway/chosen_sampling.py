"""The sampling that a request asks for. Training ignores it; a served model obeys it."""

import secrets
from typing import Any

from rollouts.engines.base import Sampling
from rollouts.errors import InvalidInput
from rollouts.gateway.fields import Fields
from rollouts.gateway.output_format import JSON_FORMATS, asked_formats
from rollouts.gateway.refusals import BadField
from rollouts.schema import parse

DEFAULT_MAX_TOKENS = 1024
_TOKEN_LIMITS = ("max_completion_tokens", "max_output_tokens", "max_tokens")


def chosen_sampling(body: Fields) -> tuple[Sampling, int]:
    """With its seed. What the engine cannot do is refused, since ignoring it would mislead."""
    body.refuse("logit_bias", "frequency_penalty", "presence_penalty", "previous_response_id")
    for asked_format in asked_formats(body):
        asked_format.choice("type", "text", *JSON_FORMATS, default="text")
    limit = next((name for name in _TOKEN_LIMITS if body.raw.get(name) is not None), "max_tokens")
    asked: dict[str, Any] = {name: body.raw.get(name) for name in ("temperature", "top_p", "top_k")}
    asked["max_tokens"] = body.get(limit, int, DEFAULT_MAX_TOKENS)
    try:
        sampling = parse(Sampling, {name: value for name, value in asked.items() if value is not None})
    except InvalidInput as error:
        field, problem = next(iter(error.problems.items()))
        raise BadField(limit if field == "max_tokens" else field, problem) from None
    return sampling, body.get("seed", int, secrets.randbits(62))
