"""A `Policy` whose replies come from the server. Providers, the gateway and rewards cannot tell.

The server gives no tokens. A call's ids only stand in for them: there are as many as the server counted, and each
is the call's number, so that `link_calls` finds the traces as it does from real ones.
"""

import functools
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager
from copy import deepcopy
from typing import Any, cast

from rollouts.chat.history import Exchange
from rollouts.chat.tool_calls import Tools
from rollouts.collection.group_runner import Round
from rollouts.engines.base import Sampling
from rollouts.images.image import Image
from rollouts.policy import Policy, Sampler
from rollouts.remote.client import ChatClient
from rollouts.remote.config import RemoteModel
from rollouts.remote.wire import CHARACTERS_PER_TOKEN, for_the_server, read_completion
from rollouts.runtime.chat_server import open_chat_server
from rollouts.runtime.progress import awaiting
from rollouts.types import Call, Message


@asynccontextmanager
async def open_round(config: RemoteModel, secrets: Mapping[str, str], size: int) -> AsyncIterator[Round]:
    """Has the remote model play groups of `size`."""
    user = f"Model '{config.model}'"
    async with open_chat_server(config, secrets, name="The model's server", user=user) as server:
        client, absent = ChatClient(config, server), cast(Any, _NoTokenizer())
        sampler = Sampler(absent, absent, Sampling(max_tokens=config.max_tokens))
        yield Round(sampler, size, step=0, make_policy=functools.partial(RemotePolicy, client))


class _NoTokenizer:
    """The little that is asked of a sampler's engine and chat format from outside its policy."""

    context_length = 128_000
    """What agents are told to plan for. The server enforces its own."""
    sees_images = True
    """A server whose model does not will say so."""

    def opens_kept_reasoning(self, call: Call) -> bool:
        return False

    def decode(self, ids: list[int]) -> str:
        return ""


class RemotePolicy(Policy):
    def __init__(self, client: ChatClient, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._client = client
        self._as_sent: dict[int, Message] = {}
        """By the `id` of a reply's message, which the history keeps alive."""

    async def _exchange(
        self,
        messages: Sequence[Message],
        tools: Sequence[dict[str, Any]],
        train: bool,
        *,
        stop: Sequence[str] = (),
        deferred: Sequence[dict[str, Any]] = (),
    ) -> Exchange:
        messages, _ = await self._admitted(messages)
        asked, offered, earlier = self._recognised(messages, tools, deferred)
        callable_tools = [*offered, *self._redact(list(deferred))]
        self._begun += 1
        number = self._begun
        with awaiting("a reply from the model's server"):
            request = for_the_server(self._as_sent.get(id(message), message) for message in asked)
            response = await self._client.complete(request, callable_tools)
        answer = read_completion(
            response, callable_tools, stop, keep_reasoning=self._client.config.keep_reasoning
        )
        inherited, count = earlier.call.ids if earlier else [], answer.output_tokens
        prompt_ids = inherited + [number] * max(1, answer.prompt_tokens - len(inherited))
        side_call = self._train_calls.is_side_call(asked, offered)
        call = Call(prompt_ids, [number] * count, [0.0] * count, [0] * count)
        call.finish_reason, call.trained = answer.reply.finish_reason, train and not side_call
        self._as_sent[id(answer.reply.message)] = answer.as_sent
        exchange = Exchange(asked, offered, answer.reply, call, side_call, answer.stop_string)
        self._history.add(exchange, list(deferred))
        return exchange

    async def _prepare(self, images: list[Image]) -> None:
        """The server has the processor."""

    def _recognised(
        self, messages: Sequence[Message], tools: Sequence[dict[str, Any]], deferred: Sequence[dict[str, Any]]
    ) -> tuple[list[Message], Tools, Exchange | None]:
        """With the exchange that these messages continue, unless the agent has added to its reply."""
        asked, offered = self._redact(list(messages)), self._redact(list(tools))
        earlier = self._history.repeated_by(asked, offered, list(deferred))
        known = earlier.as_repeated_in(asked) if earlier else []
        continued = earlier if earlier and known[-1] is earlier.reply.message else None
        return known + deepcopy(asked[len(known) :]), offered, continued

    def _prompt(
        self,
        messages: Sequence[Message],
        tools: Sequence[dict[str, Any]],
        *,
        deferred: Sequence[dict[str, Any]] = (),
    ) -> tuple[list[Message], Tools, list[int]]:
        """An estimate, for an agent that counts tokens."""
        asked, offered, _ = self._recognised(messages, tools, deferred)
        return asked, offered, [0] * (len(str([asked, offered])) // CHARACTERS_PER_TOKEN)
