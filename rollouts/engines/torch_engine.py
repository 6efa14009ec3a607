"""Samples in this process, from the very weights that the learner trains.

Each pass admits waiting calls, computes one more token for every running call, and drops those that have
ended. The engine takes turns with the learner on the device thread, so an update lands between two passes.
"""

import asyncio
import random
import time
from collections import defaultdict, deque
from contextlib import nullcontext

import torch

from rollouts.engines.base import Request, Sampling
from rollouts.engines.decoders import Generation, decoder_for
from rollouts.engines.draw import draw
from rollouts.modeling.device import on_device
from rollouts.modeling.language_model import LanguageModel
from rollouts.modeling.limits import PACK_FROM_TOKENS, TOKENS_LIKE_A_PASS
from rollouts.modeling.linear import PackedWeights
from rollouts.modeling.vision import PromptImages
from rollouts.types import Call

GATHER_SECONDS = 0.002
"""An idle engine waits this long for a first call's siblings, since a pass costs much the same for one or many."""


class TorchEngine:
    def __init__(
        self, model: LanguageModel, *, max_batch: int, cache_tokens: int, context_length: int | None = None
    ) -> None:
        self._model, self._max_batch, self._cache_tokens = model, max_batch, cache_tokens
        self.context_length = min(context_length or model.context_length, model.context_length)
        self._decoder = decoder_for(model, cache_tokens)
        self._packed, self._packed_version = PackedWeights(), model.version
        self._waiting: deque[Generation] = deque()
        self._deferred: deque[Generation] = deque()
        self._allowance = 0
        """How many lost tokens deferred calls may compute again. Each pass adds to it."""
        self._running: list[Generation] = []
        self._passes: asyncio.Task[None] | None = None
        self._failure: Exception | None = None
        self.busy_seconds = 0.0

    async def generate(self, request: Request) -> Call:
        if self._failure:
            raise self._failure
        if request.images:
            self._model.encoder()  # A refusal within a pass would end every other call too.
        shown = PromptImages.of(request.prompt_ids, request.images)
        delivery = asyncio.get_running_loop().create_future()
        call = Call(request.prompt_ids, [], [], [])
        self._waiting.append(Generation(request, call, random.Random(request.seed), delivery, shown))
        if self._passes is None or self._passes.done():
            self._passes = asyncio.create_task(self._run())
        return await delivery

    async def _run(self) -> None:
        await asyncio.sleep(GATHER_SECONDS)
        try:
            while self._waiting or self._running or self._deferred:
                # The next turns of those that have just ended go before a deferred call.
                if not (self._waiting or self._running):
                    await asyncio.sleep(GATHER_SECONDS)
                _deliver(await on_device(self._turn, asyncio.get_running_loop(), time.perf_counter()))
        except Exception as error:
            self._failure = error  # The cache may be half written, so nothing more is sampled.
            for generation in (*self._running, *self._waiting, *self._deferred):
                if not generation.delivery.done():
                    generation.delivery.set_exception(error)

    def _turn(self, loop: asyncio.AbstractEventLoop, asked_at: float) -> list[Generation]:
        """Keeps the device for as long as it had to wait for it, and for one pass at least.

        With one pass for each of the learner's packs, no call would reach its tools while the learner computes.
        """
        until = 2 * time.perf_counter() - asked_at
        ended = self._timed_pass()
        while (self._waiting or self._running) and time.perf_counter() < until and not loop.is_closed():
            loop.call_soon_threadsafe(_deliver, ended)
            ended = self._timed_pass()
        return ended

    def _timed_pass(self) -> list[Generation]:
        began = time.perf_counter()
        with torch.inference_mode():
            self._retire([generation for generation in self._running if generation.delivery.cancelled()])
            self._schedule()
            earned = max(len(self._running), TOKENS_LIKE_A_PASS[self._model.device.type])
            self._allowance = min(self._allowance + earned, self._cache_tokens)
            ended = self._retire(self._sample() if self._running else [])
        self.busy_seconds += time.perf_counter() - began
        return ended

    def _schedule(self) -> None:
        for generation in self._running:
            self._decoder.extend(generation)
        while len(self._running) < self._max_batch and (queue := self._next_queue()):
            if queue[0].delivery.cancelled():
                queue.popleft()
            elif self._running and not self._decoder.has_room(self._running, queue[0].request):
                break
            else:
                self._allowance = max(0, self._allowance - self._decoder.lost_tokens(queue[0].request))
                self._running.append(queue.popleft())
                self._decoder.extend(self._running[-1])

    def _next_queue(self) -> deque[Generation]:
        """Conversations that overflow the cache would push each other out, and compute their history in every turn.

        So those that lost theirs wait in line, and take as long to compute it again as the others take to decode.
        """
        while self._waiting and self._decoder.lost_tokens(self._waiting[0].request):
            self._deferred.append(self._waiting.popleft())
        if self._deferred and self._decoder.lost_tokens(self._deferred[0].request) <= self._allowance:
            return self._deferred
        return self._waiting if self._waiting or self._running else self._deferred

    def _sample(self) -> list[Generation]:
        """Gives every running call its next token, and returns those that this ends."""
        if self._packed_version != self._model.version:
            self._packed_version = self._model.version
            self._packed.forget()
        longest = max(generation.request.sampling.max_tokens for generation in self._running)
        with self._packed.in_use() if longest >= PACK_FROM_TOKENS else nullcontext():
            hidden, rows = self._decoder.forward()
            logits = self._model.logits(hidden)
        alike: dict[tuple[Sampling, int], list[tuple[Generation, int]]] = defaultdict(list)
        for generation, row in zip(self._running, rows, strict=True):
            alike[generation.request.sampling, generation.request.top_logprobs].append((generation, row))
        for (sampling, top), members in alike.items():
            uniforms = [generation.random.random() for generation, _ in members]
            draws = draw(logits, [row for _, row in members], uniforms, sampling, top)
            for (generation, _), token, logprob, top_ids, top_logprobs in zip(members, *draws, strict=True):
                call = generation.call
                call.output_ids.append(token)
                call.logprobs.append(logprob)
                call.versions.append(self._model.version)
                call.finish_reason = "stop" if generation.request.ends_with(call.output_ids) else "length"
                if top:
                    call.top_ids.append(top_ids)
                    call.top_logprobs.append(top_logprobs)
        return [each for each in self._running if each.call.finish_reason == "stop" or not each.tokens_left]

    def _retire(self, generations: list[Generation]) -> list[Generation]:
        for generation in generations:
            self._decoder.release(generation)
            self._running.remove(generation)
        return generations


def _deliver(generations: list[Generation]) -> None:
    for generation in generations:
        if not generation.delivery.done():
            generation.delivery.set_result(generation.call)
