"""Calls and canaries, to and from the bodies of `/v1/completions`."""

import itertools
import math
import re
import uuid
from collections.abc import Callable, Collection
from contextlib import aclosing
from dataclasses import dataclass
from typing import Any, NamedTuple

from rollouts.engines.base import Request
from rollouts.engines.vllm.client import Client, ServerLost
from rollouts.engines.weights import CANARY_IDS
from rollouts.types import Call

LABEL = re.compile(r"coppice-(\d+)-[0-9a-f]{32}")
ADAPTER_NAME = re.compile(rf"coppice-adapter-\d+|{LABEL.pattern}")
"""An earlier Coppice named adapters by their labels, and may have left one in an attached server."""
IMPOSSIBLE = -9999.0
"""What vLLM writes for minus infinity."""


@dataclass(frozen=True)
class Stamp:
    """What a call that is sent now is sampled with."""

    version: int
    model: str
    label: str
    """New with every update. It salts the prefix cache, so no call finds what earlier weights computed."""
    is_adapter: bool = False


def new_label(version: int) -> str:
    return f"coppice-{version}-{uuid.uuid4().hex}"


def free_adapter_name(taken: Collection[str]) -> str:
    """Names are used again, since vLLM keeps metric series for each name that it has ever seen."""
    names = (f"coppice-adapter-{number}" for number in itertools.count())
    return next(name for name in names if name not in taken)


class Route(NamedTuple):
    path: str
    body: dict[str, Any]
    read: Callable[[Any], dict[str, Any]] = dict
    """Gives one of its choices the form that `/v1/completions` has."""


async def complete(client: Client, request: Request, stamp: Stamp) -> Call:
    return await complete_by(Route("/v1/completions", call_body(request, stamp)), client, request, stamp)


async def complete_by(route: Route, client: Client, request: Request, stamp: Stamp) -> Call:
    if request.stop_when:
        choice = await _streamed_choice(client, request, route)
    else:
        choice = route.read((await client.post_json(route.path, route.body, None))["choices"][0])
    if choice["finish_reason"] not in ("stop", "length"):
        raise ServerLost(f"it ended the call with '{choice['finish_reason']}'")
    return read_call(choice, request, stamp)


async def _streamed_choice(client: Client, request: Request, route: Route) -> dict[str, Any]:
    """The server has no tokenizer, and so cannot see a stop string. We watch its tokens, and hang up."""
    ids: list[int] = []
    logprobs: dict[str, list[Any]] = {"token_logprobs": [], "top_logprobs": []}
    whole = {"token_ids": ids, "logprobs": logprobs}
    async with aclosing(client.post_for_events(route.path, route.body | {"stream": True})) as chunks:
        async for chunk in chunks:
            for part in map(route.read, chunk["choices"]):
                for place, token in enumerate(part["token_ids"] or ()):
                    ids.append(token)
                    for name, values in logprobs.items():
                        values.append(part["logprobs"][name][place])
                    if request.ends_with(ids):
                        return {**part, **whole, "finish_reason": "stop"}
                if part["finish_reason"]:
                    return {**part, **whole}
    raise ServerLost("it broke off a call")


def call_body(request: Request, stamp: Stamp) -> dict[str, Any]:
    sampling = request.sampling
    return {
        "model": stamp.model,
        "cache_salt": stamp.label,
        "prompt": request.prompt_ids,
        "max_tokens": sampling.max_tokens,
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "top_k": sampling.top_k or 0,
        "seed": request.seed % 2**63,
        "ignore_eos": True,
        "stop_token_ids": sorted(request.stop_ids),
        "logprobs": request.top_logprobs,
        "return_token_ids": True,
        "return_tokens_as_token_ids": True,
        "return_weight_versions": True,  # Releases that cannot tell them pass over this.
    }


def read_call(choice: dict[str, Any], request: Request, stamp: Stamp) -> Call:
    ids, logprobs = choice["token_ids"], choice["logprobs"]
    call = Call(request.prompt_ids, ids, logprobs["token_logprobs"], _versions(choice, stamp))
    call.finish_reason = "stop" if request.ends_with(ids) else "length"
    for alternatives in logprobs["top_logprobs"] if request.top_logprobs else ():
        # The sampled token is listed too, and first, however unlikely it was.
        best = sorted(alternatives.items(), key=lambda pair: -pair[1])[: request.top_logprobs]
        call.top_ids.append([int(token.removeprefix("token_id:")) for token, _ in best])
        call.top_logprobs.append([value if value > IMPOSSIBLE else -math.inf for _, value in best])
    return call


def _versions(choice: dict[str, Any], stamp: Stamp) -> list[int]:
    """A token bears the version at which its call was sent, unless the server says that it is of a later one."""
    versions = [stamp.version] * len(choice["token_ids"])
    if not stamp.is_adapter:  # A call keeps its adapter to the end.
        for span in choice.get("weight_versions") or ():
            if label := LABEL.fullmatch(span["version"]):
                for position in range(span["start"], min(span["end"], len(versions))):
                    versions[position] = max(stamp.version, int(label[1]))
    return versions


def canary_body(stamp: Stamp, *, urgent: bool) -> dict[str, Any]:
    return {
        "model": stamp.model,
        "cache_salt": stamp.label,
        "prompt": CANARY_IDS,
        "max_tokens": 1,
        "temperature": 0,
        "prompt_logprobs": 0,
        "return_token_ids": True,
        "priority": -1 if urgent else 0,
    }


def read_canary(choice: dict[str, Any]) -> list[float]:
    positions = zip(CANARY_IDS[1:], choice["prompt_logprobs"][1:], strict=True)
    return [logprobs[str(token)]["logprob"] for token, logprobs in positions]
