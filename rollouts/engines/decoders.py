"""One forward pass for all running calls: as a tree where the model allows it, else as batches of rows."""

import asyncio
import random
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rollouts.engines.base import Request
from rollouts.engines.prefix_cache import ROOT, PrefixCache
from rollouts.modeling.attention import Path
from rollouts.modeling.language_model import LanguageModel
from rollouts.modeling.limits import PREFILL_TOKENS
from rollouts.modeling.vision import NO_IMAGES, PromptImages
from rollouts.types import Call


@dataclass(eq=False)
class Generation:
    request: Request
    call: Call
    random: random.Random
    delivery: asyncio.Future[Call]
    shown: PromptImages = NO_IMAGES
    slots: NDArray[np.int64] = field(default_factory=lambda: np.zeros(0, dtype=np.int64))

    @property
    def tokens_left(self) -> int:
        return self.request.sampling.max_tokens - len(self.call.output_ids)


class Decoder(Protocol):
    def extend(self, generation: Generation) -> None:
        """Adds the tokens that the model has not seen yet to the next pass."""

    def has_room(self, running: list[Generation], request: Request) -> bool: ...

    def lost_tokens(self, request: Request) -> int:
        """How much of its history a full cache has dropped, which it would compute again at the others' expense."""

    def forward(self) -> tuple[Tensor, list[int]]:
        """Distinct hidden states, and the row among them of each generation in the order extended."""

    def release(self, generation: Generation) -> None: ...


class TreeDecoder:
    """Computes each distinct prefix once, whether it is a prompt or the same few sampled tokens."""

    def __init__(self, model: LanguageModel, cache_tokens: int) -> None:
        self._model, self._cache_tokens = model, cache_tokens
        self._cache = PrefixCache(cache_tokens)
        self._cached_version = model.version
        self._begin_pass()

    def _begin_pass(self) -> None:
        self._tokens: list[int] = []
        self._paths: list[Path] = []
        self._shown: list[PromptImages] = []
        self._places: dict[int, int] = {}
        self._last_slots: list[int] = []
        self._junctions: list[int] = []

    def extend(self, generation: Generation) -> None:
        if self._cached_version != self._model.version:
            self._cached_version = self._model.version
            self._cache.forget()
        call, known = generation.call, len(generation.slots)
        unseen = call.output_ids[-1:] if known else call.ids
        slot = int(generation.slots[-1]) if known else ROOT
        self._cache.states.spent.add(slot)
        added, fresh = [], 0
        for token in unseen:
            slot, is_new = self._cache.take(slot, token)
            added.append(slot)
            fresh += is_new
        if not known and len(unseen) - fresh < generation.request.seen_tokens:
            self._cache.is_cramped = True
        if not fresh and slot not in self._places:
            fresh = 1  # The cache has the last node's keys, but not the hidden state to sample from.
        if fresh and not known and self._model.is_recurrent:
            fresh = self._back_to_a_state(added, fresh)
        generation.slots = np.append(generation.slots, added)
        self._last_slots.append(slot)
        if fresh:
            self._places.update({each: place for place, each in enumerate(added[-fresh:], len(self._tokens))})
            self._tokens += unseen[-fresh:]
            self._paths.append(Path(generation.slots, len(generation.slots) - fresh))
            self._shown.append(generation.shown)

    def _back_to_a_state(self, slots: list[int], fresh: int) -> int:
        """How many nodes to compute, since not every cached one has a state. The one at which they part gets one."""
        cached = len(slots) - fresh
        self._junctions += slots[cached - 1 : cached] if cached else []
        while (
            cached and slots[cached - 1] not in self._places and slots[cached - 1] not in self._cache.states
        ):
            cached -= 1
        return len(slots) - cached

    def has_room(self, running: list[Generation], request: Request) -> bool:
        promised = self._cache.in_use + sum(generation.tokens_left for generation in running)
        needed = len(request.prompt_ids) + request.sampling.max_tokens
        return promised + needed <= self._cache_tokens and len(self._tokens) - len(running) < PREFILL_TOKENS

    def lost_tokens(self, request: Request) -> int:
        if not self._cache.has_overflowed:
            return 0
        return self._cache.missing(request.prompt_ids[: request.seen_tokens])

    def forward(self) -> tuple[Tensor, list[int]]:
        places, rows = np.unique([self._places[slot] for slot in self._last_slots], return_inverse=True)
        self._cache.states.wanted = [*self._junctions, *self._last_slots]
        hidden = self._model.hidden(self._tokens, self._paths, self._cache, self._shown)[places.tolist()]
        self._cache.states.settle(self._last_slots if self._model.is_recurrent else [])
        self._begin_pass()
        return hidden, rows.tolist()

    def release(self, generation: Generation) -> None:
        self._cache.release(generation.slots)


class LongRopeDecoder:
    """transformers picks LongRoPE's frequencies by a pass's deepest token, so short and long calls go apart.

    A call that grows long is computed afresh, as in `generate`.
    """

    def __init__(self, short: Decoder, long: Decoder, limit: int) -> None:
        self._decoders, self._limit = (short, long), limit
        self._is_long: dict[Generation, bool] = {}
        self._order: list[bool] = []

    def extend(self, generation: Generation) -> None:
        call = generation.call
        is_long = len(call.prompt_ids) + len(call.output_ids) > self._limit
        if self._is_long.get(generation, is_long) != is_long:
            self.release(generation)
            generation.slots = generation.slots[:0]
        self._is_long[generation] = is_long
        self._order.append(is_long)
        self._decoders[is_long].extend(generation)

    def has_room(self, running: list[Generation], request: Request) -> bool:
        return all(each.has_room(running, request) for each in self._decoders)

    def lost_tokens(self, request: Request) -> int:
        return self._decoders[len(request.prompt_ids) > self._limit].lost_tokens(request)

    def forward(self) -> tuple[Tensor, list[int]]:
        order, self._order = self._order, []
        results = {is_long: self._decoders[is_long].forward() for is_long in set(order)}
        states = {is_long: iter(hidden[rows]) for is_long, (hidden, rows) in results.items()}
        return torch.stack([next(states[is_long]) for is_long in order]), list(range(len(order)))

    def release(self, generation: Generation) -> None:
        self._decoders[self._is_long.pop(generation)].release(generation)


@dataclass(eq=False)
class _Rows:
    members: list[Generation]
    mask: Tensor
    cache: Any = None


class RowDecoder:
    """Calls that are admitted together form a batch, with a cache of the model's own."""

    def __init__(self, model: LanguageModel, cache_tokens: int) -> None:
        self._model, self._cache_tokens = model, cache_tokens
        self._batches: list[_Rows] = []
        self._order: list[Generation] = []

    def extend(self, generation: Generation) -> None:
        self._order.append(generation)

    def has_room(self, running: list[Generation], request: Request) -> bool:
        requests = [request, *(generation.request for generation in running)]
        return sum(len(each.prompt_ids) + each.sampling.max_tokens for each in requests) <= self._cache_tokens

    def lost_tokens(self, request: Request) -> int:
        return 0

    def forward(self) -> tuple[Tensor, list[int]]:
        order, self._order = self._order, []
        hidden: dict[Generation, Tensor] = {}
        self._batches = [
            each for each in self._batches if each.cache is not None and self._keep(each, set(order))
        ]
        for batch in self._batches:
            batch.mask = torch.nn.functional.pad(batch.mask, (0, 1), value=1)
            hidden |= self._pass(batch, [each.call.output_ids[-1:] for each in batch.members])
        alike: dict[int, list[Generation]] = defaultdict(list)
        for each in (each for each in order if each not in hidden):
            length = len(each.call.ids)  # Padding at most doubles a row.
            alike[length.bit_length() if self._model.takes_padding else length].append(each)
        for members in alike.values():
            rows = [each.call.ids for each in members]
            gaps = [max(map(len, rows)) - len(row) for row in rows]
            mask = torch.tensor([[0] * gap + [1] * len(row) for gap, row in zip(gaps, rows, strict=True)])
            self._batches.append(_Rows(members, mask.to(self._model.device)))
            hidden |= self._pass(
                self._batches[-1], [row[:1] * gap + row for gap, row in zip(gaps, rows, strict=True)]
            )
        return torch.stack([hidden[each] for each in order]), list(range(len(order)))

    def release(self, generation: Generation) -> None:
        """Its row goes in the next pass, with all others that have ended."""

    def _keep(self, batch: _Rows, running: set[Generation]) -> bool:
        kept = [row for row, each in enumerate(batch.members) if each in running]
        if kept and len(kept) < len(batch.members):
            batch.cache.reorder_cache(torch.tensor(kept, device=self._model.device))
            batch.members, batch.mask = [batch.members[row] for row in kept], batch.mask[kept]
        return bool(kept)

    def _pass(self, batch: _Rows, rows: list[list[int]]) -> dict[Generation, Tensor]:
        inputs = {"input_ids": torch.tensor(rows, device=self._model.device)}
        if self._model.takes_padding:
            positions = (batch.mask.cumsum(1) - 1).clamp(0)[:, -len(rows[0]) :]
            inputs |= {"attention_mask": batch.mask, "position_ids": positions}
        with self._model.autocast():
            output = self._model.body(**inputs, cache=batch.cache, use_cache=True)
        batch.cache = getattr(output, "cache", None)
        return dict(zip(batch.members, output.last_hidden_state[:, -1], strict=True))


def decoder_for(model: LanguageModel, cache_tokens: int) -> Decoder:
    kind: Callable[[LanguageModel, int], Decoder] = RowDecoder if model.why_no_trees else TreeDecoder
    if model.long_rope_from:
        return LongRopeDecoder(kind(model, cache_tokens), kind(model, cache_tokens), model.long_rope_from)
    return kind(model, cache_tokens)
