"""One rollout's right to call the gateway."""

import asyncio
import contextlib
import hashlib
import secrets
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any

from rollouts.chat.history import Exchange
from rollouts.gateway.refusals import Overflow, Refusal
from rollouts.policy import Policy, answering_exchange, exchanges_of, sampler_of

MODEL = "policy"
RECEIPT_HEADER = "X-Coppice-Receipt"


@dataclass(eq=False)
class Access:
    id: str
    """Unguessable. With the collector-wide key, a shared server reaches this rollout by it."""
    key: str
    path: str
    """Below the gateway's origin, without `/v1`."""
    origin: str
    policy: Policy
    model: str = MODEL
    failure: Exception | None = None
    """What the engine raised, if it did. An agent would swallow it, so it is raised when the access ends."""
    in_flight: set[asyncio.Task[Any]] = field(default_factory=set)
    ended: bool = False
    responses: dict[str, list[dict[str, Any]]] = field(default_factory=dict, repr=False)
    """For the Responses API: the items up to and including each response, by its id."""
    response_items: dict[str, dict[str, Any]] = field(default_factory=dict, repr=False)
    receipts: dict[str, Exchange] = field(default_factory=dict, repr=False)
    """The replies to requests that named themselves in `RECEIPT_HEADER`: a relay may fail to pass one on."""
    _last_refusal: Refusal | None = None
    _exchanges_before_refusal: int = 0

    def record_refusal(self, refusal: Refusal) -> None:
        self._last_refusal, self._exchanges_before_refusal = refusal, len(exchanges_of(self.policy))

    @property
    def refusal(self) -> Refusal | None:
        """The last 400, unless the agent got past it. A side call that was answered since does not count."""
        exchanges = exchanges_of(self.policy)
        answer = answering_exchange(exchanges)
        since = exchanges[self._exchanges_before_refusal :]
        return None if any(each is answer and not each.side_call for each in since) else self._last_refusal

    @property
    def context_full(self) -> bool:
        """Whether the agent's work ends with a prompt that did not fit."""
        return isinstance(self.refusal, Overflow)

    @property
    def context_length(self) -> int:
        return sampler_of(self.policy).engine.context_length

    @property
    def limit_variables(self) -> dict[str, str]:
        """Tell an agent when to compact its history. Claude Code would assume a million tokens."""
        context, output = str(self.context_length), str(sampler_of(self.policy).sampling.max_tokens)
        return {
            "COPPICE_CONTEXT_TOKENS": context,
            "CLAUDE_CODE_MAX_CONTEXT_TOKENS": context,
            "CLAUDE_CODE_MAX_OUTPUT_TOKENS": output,
        }

    @property
    def url(self) -> str:
        """The base URL for an OpenAI client."""
        return f"{self.origin}{self.path}/v1"


class Accesses:
    def __init__(self, shared_key: str) -> None:
        self.shared_key = shared_key
        self._shared = {_digest(shared_key)}
        self._open: dict[str, Access] = {}
        self._by_key: dict[bytes, Access] = {}

    def find(self, rollout_id: str, key: str) -> Access | None:
        access = self._open.get(rollout_id)
        return access if self.is_shared(key) or self.owning(key) is access else None

    def owning(self, key: str) -> Access | None:
        return self._by_key.get(_digest(key))

    def is_shared(self, key: str) -> bool:
        return _digest(key) in self._shared

    def share(self, key: str) -> None:
        """Accepts one more collector-wide key: one that a server was given before this collector began."""
        self._shared.add(_digest(key))

    @contextlib.asynccontextmanager
    async def grant(self, policy: Policy, origin: str) -> AsyncIterator[Access]:
        id_ = secrets.token_hex(16)
        access = self._open[id_] = Access(
            id_, f"sk-{secrets.token_urlsafe(24)}", f"/rollouts/{id_}", origin, policy
        )
        self._by_key[_digest(access.key)] = access
        try:
            yield access
        finally:
            del self._open[id_], self._by_key[_digest(access.key)]
            access.ended = True
            for task in access.in_flight:
                task.cancel()
            await asyncio.gather(*access.in_flight, return_exceptions=True)
            if access.failure:
                raise access.failure


def _digest(key: str) -> bytes:
    """Keys are compared by their digests, so that timing tells nothing about them."""
    return hashlib.sha256(key.encode(errors="replace")).digest()
