"""One rank's part of the learner's work. Its public coroutines are the commands that the leader gives."""

import asyncio
import gc
import math
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypedDict

import torch
from torch import Tensor

from rollouts.engines.weights import CANARY_IDS
from rollouts.errors import OutOfMemory
from rollouts.image_tokens import ImageSpan, from_stored, to_stored
from rollouts.images.image import Image
from rollouts.modeling.adapters import own_name
from rollouts.modeling.device import on_device
from rollouts.modeling.limits import shortest_trunk
from rollouts.modeling.vision import PromptImages
from rollouts.types import Call
from trainer.algorithm.batch import Sample
from trainer.algorithm.packing import Pack
from trainer.config import RunConfig
from trainer.learner.checkpoints import read_optimizer
from trainer.learner.distributed.balancing import deal_packs
from trainer.learner.distributed.ranks import Ranks
from trainer.learner.distributed.sharding import gathered, is_sharded, own_part, shard
from trainer.learner.gradients import IDLE, StepGradients
from trainer.learner.models import Models
from trainer.learner.optimizer import OptimizerState, make_optimizer, restore_state, state_by_name
from trainer.metrics.flops import peak_flops

PlainPrompt = tuple[list[int], list[ImageSpan]]
PlainSample = tuple[
    PlainPrompt, list[int], list[float], list[list[int]], list[list[float]], int, float, float
]


class StepReport(TypedDict):
    out_of_memory: bool
    sums: dict[str, float]
    seconds: float
    peak_flops: float


def plain(sample: Sample) -> PlainSample:
    """What the other ranks need of it."""
    call = sample.call
    prompt = to_stored(call.prompt_ids) if call.images else (call.prompt_ids, [])
    tokens = prompt, call.output_ids, call.logprobs, call.top_ids, call.top_logprobs
    return *tokens, sample.rollout, sample.advantage, sample.weight


def _restored(sample: PlainSample, images: Mapping[str, Image]) -> Sample:
    (ids, spans), output, logprobs, top_ids, top_logprobs, rollout, advantage, weight = sample
    call = Call(from_stored(ids, spans) if spans else ids, output, logprobs, [], top_ids, top_logprobs)
    call.images = {sha256: images[sha256] for *_, sha256 in spans}
    return Sample(call, rollout, advantage, weight)


class RankWorker:
    def __init__(
        self, models: Models, config: RunConfig, resume_from: Path | None = None, ranks: Ranks | None = None
    ) -> None:
        """Call it on the device thread."""
        self.models, self._config, self._ranks = models, config, ranks
        self._rank = ranks.rank if ranks else 0
        self.sharded = config.learner.strategy == "fsdp"
        if ranks and self.sharded:
            mesh = ranks.mesh()
            for model in models.all:
                shard(model, mesh, ranks.device)
        # Noted once, since an adapter's parameters look frozen while the reference is computed.
        named = models.policy.module.named_parameters()
        self.parameters = {name: each for name, each in named if each.requires_grad}
        self.optimizer = make_optimizer(self.parameters, config.optimizer)
        if resume_from:
            saved = read_optimizer(resume_from).items()
            restore_state(
                self.optimizer, {own_name(models.policy.module, name): each for name, each in saved}
            )
        self._peak_flops = peak_flops(models.policy)
        self.busy_seconds = 0.0
        self.packs: dict[str, list[list[Pack]]] = {}
        """The step's packs for `measure` and for `accumulate`, by rank."""

    async def begin(
        self, samples: list[PlainSample], budget: int, images: Sequence[Image | str] = (), trunks: bool = True
    ) -> None:
        """Every rank deals the same packs to all. Images reach the other ranks as `data:` URLs."""
        read = [
            await asyncio.to_thread(Image.from_url, each) if isinstance(each, str) else each
            for each in images
        ]
        by_hash = {image.sha256: image for image in read}
        hands = self._deal([_restored(each, by_hash) for each in samples], budget, trunks)
        self._step = await on_device(self._fresh_step, [pack for hand in hands for pack in hand])
        to_measure = self._deal(self._step.to_measure, budget, trunks)
        self.packs = {"measure": to_measure, "accumulate": hands}
        self._out_of_memory, self._busy_before = False, self.busy_seconds

    async def passes(self, kind: str, start: int, end: int) -> None:
        """Over this rank's packs from `start` up to `end`. Sampling gets a turn between them."""
        packs = self.packs[kind][self._rank][start:end]
        if self.sharded:
            packs += [IDLE] * (end - start - len(packs))
        for pack in packs:
            if not self._out_of_memory:
                await self._timed(self._pass, getattr(self._step, kind), pack)

    async def sum_log_ratios(self) -> None:
        if self._ranks:
            self._step.log_ratio_sums = await self._timed(self._ranks.sum, self._step.log_ratio_sums)

    async def finish(self) -> list[StepReport]:
        """Sums the ranks' gradients, unless one ran out of memory. Returns each rank's report."""
        report = StepReport(
            out_of_memory=self._out_of_memory,
            sums=self._step.sums,
            seconds=self.busy_seconds - self._busy_before,
            peak_flops=self._peak_flops,
        )
        reports: list[StepReport] = await self._ranks.gather(report) if self._ranks else [report]
        if any(each["out_of_memory"] for each in reports):
            await on_device(self._free_memory)
        elif self._ranks:
            whole = [each for each in self.parameters.values() if not is_sharded(each)]
            await self._timed(self._ranks.sum_gradients, whole)
        return reports

    async def gradient_norm(self) -> float:
        norm: float = await self._timed(self._gradient_norm)
        return norm

    async def update(self, learning_rate: float, scale: float) -> None:
        """It needs no other rank."""
        await self._timed(self._update, learning_rate, scale)

    async def canary(self) -> list[float]:
        return await on_device(self.models.policy.exact_logprobs, CANARY_IDS)

    async def image_canary(self, ids: list[int], url: str) -> list[float]:
        image = Image.from_url(url)
        shown = [PromptImages.of(ids, {image.sha256: image})]
        return await on_device(self.models.policy.exact_logprobs, ids, shown)

    async def whole_weights(self) -> dict[str, Tensor]:
        return await self._whole({name: each.detach() for name, each in self.parameters.items()})

    async def whole_state(self) -> dict[str, Tensor]:
        """Never beside a pass: FSDP answers `state_dict` by freeing the layer that is being computed."""
        state: dict[str, Tensor] = self.models.policy.module.state_dict()
        # The rest are left as they are, so that transformers still sees which of them are tied.
        return state | await self._whole({name: each for name, each in state.items() if is_sharded(each)})

    async def whole_optimizer_state(self) -> OptimizerState:
        return {name: await self._whole(state) for name, state in state_by_name(self.optimizer).items()}

    async def _whole(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Where they are sharded, only the leader gets them."""
        return await on_device(self._gather, tensors) if self.sharded else tensors

    def _gather(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        one_by_one = ((name, gathered(each)) for name, each in tensors.items())
        return {name: each.to("cpu", copy=True) for name, each in one_by_one if self._rank == 0}

    async def _timed(self, function: Callable[..., Any], *arguments: Any) -> Any:
        def run() -> Any:
            began = time.perf_counter()
            result = function(*arguments)
            if self.models.policy.device.type == "cuda":
                torch.cuda.synchronize()
            self.busy_seconds += time.perf_counter() - began
            return result

        return await on_device(run)

    def _deal(self, samples: list[Sample], budget: int, trunks: bool) -> list[list[Pack]]:
        """Under LongRoPE a long row would change the position embeddings of the short ones in its pack.

        Its trunk would have the short ones'. Sharded ranks take no trunks either, since their passes must be in step.
        """
        ranks, branching = self._config.learner.ranks, self.models.without_trees is None
        limit = self.models.long_rope_from or math.inf
        longest = max((len(each.call.ids) for each in samples), default=0)
        shortest = (
            shortest_trunk(budget, longest, self.models.policy.device.type)
            if trunks and not self.sharded
            else 0
        )
        short, long = (
            deal_packs(
                [each for each in samples if (len(each.call.ids) - 1 > limit) == is_long],
                budget,
                ranks,
                branching=branching,
                shortest_trunk=0 if is_long else shortest,
            )
            for is_long in (False, True)
        )
        return [first + second for first, second in zip(short, long, strict=True)]

    def _fresh_step(self, packs: list[Pack]) -> StepGradients:
        self.optimizer.zero_grad()  # A step that was cancelled may have left some.
        return StepGradients(self.models, self._config, packs)

    def _pass(self, function: Callable[[Pack], None], pack: Pack) -> None:
        try:
            function(pack)
        except (MemoryError, RuntimeError) as error:
            if not _is_out_of_memory(error):
                raise
            if self.sharded:  # The others are in the middle of a layer, waiting for this rank.
                raise OutOfMemory(
                    f"The learner ran out of memory on a pack of {len(pack.tokens)} tokens, and with fsdp it "
                    "cannot try again. Lower token_budget or max_trace_tokens, or set gradient_checkpointing."
                ) from None
            self._out_of_memory = True

    def _free_memory(self) -> None:
        self._step.trunks.clear()
        self.optimizer.zero_grad()
        gc.collect()
        torch.cuda.empty_cache()

    def _gradients(self) -> list[Tensor]:
        return [each.grad for each in self.parameters.values() if each.grad is not None]

    @torch.no_grad()
    def _gradient_norm(self) -> float:
        gradients, norm_of = self._gradients(), torch.nn.utils.get_total_norm
        norm = norm_of([each for each in gradients if not is_sharded(each)]).item()
        if self._ranks and self.sharded:
            parts = norm_of([own_part(each) for each in gradients if is_sharded(each)])
            squares = self._ranks.sum(parts.to(self._ranks.device, torch.float64) ** 2)
            return math.hypot(norm, squares.sqrt().item())
        return float(norm)

    @torch.no_grad()
    def _update(self, learning_rate: float, scale: float) -> None:
        if gradients := self._gradients():
            if scale != 1:
                torch._foreach_mul_([own_part(each) for each in gradients], scale)
            for group in self.optimizer.param_groups:
                group["lr"] = learning_rate
            self.optimizer.step()
            self.optimizer.zero_grad()
        self.models.policy.version += 1


def _is_out_of_memory(error: BaseException) -> bool:
    # On a CPU torch raises a plain RuntimeError.
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error)
