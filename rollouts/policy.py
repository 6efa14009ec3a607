"""The one door through which a rollout reaches the model."""

import asyncio
from collections.abc import Sequence
from copy import deepcopy
from dataclasses import dataclass
from typing import Any

from rollouts.chat.call_filter import CallFilter
from rollouts.chat.format import ChatFormat
from rollouts.chat.history import Exchange, History, gist
from rollouts.chat.stop_strings import StopStrings, checked_stop_strings
from rollouts.chat.tool_calls import Tools
from rollouts.chat.visibility import check_turn_shown
from rollouts.collection.seeds import derive_seed
from rollouts.engines.base import Engine, Request, Sampling
from rollouts.errors import ContextFull, InvalidInput
from rollouts.images.content import is_image_part, normalized_messages
from rollouts.images.image import Image
from rollouts.images.references import image_of, references_in
from rollouts.redaction import Redactor
from rollouts.runtime.progress import awaiting
from rollouts.traces import link_calls
from rollouts.types import OPENED_REASONING, Message, Outcome, Reply, Rollout

HOPELESS_CHARACTERS_PER_TOKEN = 64
"""Text this many times the context is refused unread: tokenising it would stall every other rollout."""


@dataclass(frozen=True)
class Sampler:
    """A model and the way that a run draws from it."""

    engine: Engine
    chat: ChatFormat
    sampling: Sampling
    top_logprobs: int = 0


class PromptTooLong(ContextFull):
    def __init__(self, tokens: int, window: int, *, exact: bool = True) -> None:
        super().__init__(
            f"The prompt has {'' if exact else 'about '}{tokens} tokens, and the context holds {window}."
        )
        self.tokens = tokens


class Policy:
    """One rollout's handle on the model. It records every call exactly, so providers never see a token."""

    def __init__(
        self,
        sampler: Sampler,
        seed: int,
        redact: Redactor | None = None,
        train_calls: CallFilter | None = None,
    ) -> None:
        self._in_order = asyncio.Lock()
        """A call's seed follows from its place, however long its images take."""
        self._train_calls = train_calls or CallFilter()
        self._redact = redact or Redactor({})
        self._sampler = sampler
        self._seed = seed
        self._begun = 0
        self._last_prompt: list[int] = []
        self._history = History()

    async def chat(
        self,
        messages: Sequence[Message],
        tools: Sequence[dict[str, Any]] = (),
        *,
        train: bool = True,
        stop: str | Sequence[str] = (),
    ) -> Reply:
        """Samples the next reply. Calls may branch, rewrite their history and run concurrently.

        A message's content may be a list of text and image parts, with `data:` URLs or Pillow images.
        `train=False` keeps this call out of the loss. The reply ends before the first of the `stop` strings.
        Raises `ContextFull` if no token would fit.
        """
        try:
            stop = checked_stop_strings(stop)
        except ValueError as error:
            raise InvalidInput({"stop": str(error)}) from None
        return deepcopy((await self._exchange(messages, tools, train, stop=stop)).reply)

    async def _exchange(
        self,
        messages: Sequence[Message],
        tools: Sequence[dict[str, Any]],
        train: bool,
        *,
        stop: Sequence[str] = (),
        deferred: Sequence[dict[str, Any]] = (),
    ) -> Exchange:
        """`deferred` tools may be called too, though the prompt does not list them."""
        sampler = self._sampler
        messages, images = await self._admitted(messages)
        asked, offered, prompt_ids = self._prompt(messages, tools, deferred=deferred)
        window = sampler.engine.context_length
        if len(prompt_ids) >= window:
            raise PromptTooLong(len(prompt_ids), window)
        max_tokens = min(sampler.sampling.max_tokens, window - len(prompt_ids))
        self._begun += 1
        stop_strings = StopStrings(stop, sampler.chat, prompt_ids) if stop else None
        request = Request(
            prompt_ids=prompt_ids,
            sampling=sampler.sampling.model_copy(update={"max_tokens": max_tokens}),
            stop_ids=sampler.chat.stop_ids,
            seed=derive_seed(self._seed, self._begun),
            top_logprobs=sampler.top_logprobs,
            stop_when=stop_strings.reached if stop_strings else None,
            images=images,
            seen_tokens=len(self._last_prompt)
            if prompt_ids[: len(self._last_prompt)] == self._last_prompt
            else 0,
        )
        self._last_prompt = prompt_ids
        with awaiting("a reply from the engine"):
            call = await sampler.engine.generate(request)
        callable_tools = [*offered, *deferred]
        cut = stop_strings.cut(call, callable_tools) if stop_strings else None
        call, reply, stop_string = cut or (call, sampler.chat.parse(call, callable_tools), None)
        side_call = self._train_calls.is_side_call(asked, offered)
        call.trained, call.images = train and not side_call, images
        exchange = Exchange(asked, offered, reply, call, side_call, stop_string)
        self._history.add(exchange, list(deferred))
        return exchange

    async def _admitted(self, messages: Sequence[Message]) -> tuple[Sequence[Message], dict[str, Image]]:
        """With every image as a reference that carries it, and those images by hash."""
        messages = [
            each | {"content": "\n".join(each["content"])} if _is_strings(each) else each for each in messages
        ]
        contents = (each.get("content") for each in messages)
        async with self._in_order:
            if not any(isinstance(each, list) and any(map(is_image_part, each)) for each in contents):
                return messages, {}
            with awaiting("the reading of images"):
                messages = await asyncio.to_thread(normalized_messages, messages)
                images = list(map(image_of, references_in([each.get("content") for each in messages])))
                await self._prepare(images)
        return messages, {image.sha256: image for image in images}

    async def _prepare(self, images: list[Image]) -> None:
        tokens, window = 0, self._sampler.engine.context_length
        for count, image in enumerate(images, 1):
            if (tokens := tokens + await self._sampler.chat.images.prepare(image)) >= window:
                raise PromptTooLong(tokens * len(images) // count, window, exact=False)

    def _prompt(
        self,
        messages: Sequence[Message],
        tools: Sequence[dict[str, Any]],
        *,
        deferred: Sequence[dict[str, Any]] = (),
    ) -> tuple[list[Message], Tools, list[int]]:
        """Continues the longest earlier call that these messages repeat, so that sampled ids stay as sampled."""
        chat, window = self._sampler.chat, self._sampler.engine.context_length
        characters = sum(len(str(message.get("content"))) for message in messages)
        if characters > window * HOPELESS_CHARACTERS_PER_TOKEN:
            raise PromptTooLong(characters // 4, window, exact=False)
        asked, offered = self._redact(list(messages)), self._redact(list(tools))
        earlier = self._history.repeated_by(asked, offered, list(deferred))
        known = earlier.as_repeated_in(asked) if earlier else []
        asked = known + deepcopy(asked[len(known) :])
        check_turn_shown(chat, asked, offered)
        if earlier and earlier.stop_string is not None:
            if prompt_ids := chat.prompt_after_stop_string(earlier.call, len(earlier.asked), asked, offered):
                return asked, offered, prompt_ids
        elif earlier and (following := chat.ids_after(earlier.call, len(earlier.asked), asked, offered)):
            return asked, offered, earlier.call.ids + following
        return asked, offered, chat.render(asked, offered)


def _is_strings(message: Message) -> bool:
    """As `[*images, text]` is where there are no images. Templates would drop it, or print it as a list."""
    return isinstance(content := message.get("content"), list) and all(
        isinstance(each, str) for each in content
    )


# These are functions so that `Policy` shows the authors of providers nothing but `chat`.


def exchanges_of(policy: Policy) -> list[Exchange]:
    """In the order in which they were sampled."""
    return policy._history.exchanges


def answering_exchange(exchanges: Sequence[Exchange]) -> Exchange | None:
    """The one that holds the rollout's answer. A side call, or one that was hung up on, may follow it."""
    candidates = (
        [exchange for exchange in exchanges if exchange.call.trained]
        or [exchange for exchange in exchanges if not exchange.side_call]
        or exchanges
    )
    return candidates[-1] if candidates else None


def is_side_call(policy: Policy, messages: list[Message], tools: Tools) -> bool:
    return policy._train_calls.is_side_call(messages, tools)


def sampler_of(policy: Policy) -> Sampler:
    return policy._sampler


async def count_prompt_tokens(policy: Policy, messages: list[Message], tools: Tools) -> int:
    admitted, _ = await policy._admitted(messages)
    _, _, prompt_ids = policy._prompt(admitted, tools)
    return len(prompt_ids)


async def undelivered_exchange(
    policy: Policy,
    messages: list[Message],
    tools: Tools,
    *,
    stop: Sequence[str] = (),
    deferred: Sequence[dict[str, Any]] = (),
) -> Exchange:
    """Samples a reply that carries no loss until whoever delivers it sets `call.trained`."""
    return await policy._exchange(messages, tools, train=False, stop=stop, deferred=deferred)


def recorded_rollout(policy: Policy, outcome: Outcome) -> Rollout:
    """The rollout that a policy has seen. An outcome without messages takes the answering conversation."""
    exchanges = exchanges_of(policy)
    calls = [exchange.call for exchange in exchanges]
    link_calls(calls)
    for exchange in exchanges:
        parent = exchange.call.parent
        shown_before = 0 if parent is None else len(exchanges[parent].asked) + 1
        exchange.call.messages = [*exchange.asked[shown_before:], exchange.reply.message]
        if parent is None or exchanges[parent].tools != exchange.tools:
            exchange.call.tools = list(exchange.tools)
    # The outcome's last reply need not be the last to arrive: a side call may have come after it.
    said = {gist(message) for message in outcome.messages if message.get("role") == "assistant"}
    shown = [exchange for exchange in exchanges if gist(exchange.reply.message) in said]
    answer = shown[-1] if shown else answering_exchange(exchanges)
    is_opened = answer and policy._sampler.chat.opens_kept_reasoning(answer.call)
    return Rollout(
        calls=calls,
        messages=outcome.messages or (answer.conversation if answer else []),
        completion=answer.reply.text if answer else "",
        stop_reason=outcome.stop_reason,
        info=outcome.info | {OPENED_REASONING: True} if is_opened else outcome.info,
    )
