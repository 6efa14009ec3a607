"""Turns a batch into gradients, and gradients into the next version, on however many processes."""

import asyncio
import math
from collections import defaultdict
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any, TypeVar

from torch import Tensor

from rollouts.errors import CoppiceError, OutOfMemory
from rollouts.runtime.progress import awaiting
from trainer.algorithm.batch import Sample
from trainer.algorithm.packing import Pack, computed_tokens, sorted_rows
from trainer.config import RunConfig
from trainer.learner import checkpoints
from trainer.learner.distributed.coordinator import Coordinator
from trainer.learner.rank_worker import RankWorker, StepReport, plain
from trainer.metrics.flops import FlopCounter
from trainer.store.manifest import Manifest

Metrics = dict[str, Any]
R = TypeVar("R")
Command = Callable[..., Coroutine[Any, Any, R]]


class Learner:
    """Whatever reads the weights may run beside `compute_gradients`, but not beside `update`."""

    def __init__(self, worker: RankWorker, config: RunConfig, coordinator: Coordinator | None = None) -> None:
        self.models, self._worker, self._config, self._coordinator = (
            worker.models,
            worker,
            config,
            coordinator,
        )
        self.parameters, self.optimizer = list(worker.parameters.values()), worker.optimizer
        self.token_budget = config.token_budget
        """Halved for the rest of the run whenever memory runs out."""
        self._trunks = True
        self._encoded = 0
        self._flops = FlopCounter(worker.models.policy)

    @property
    def busy_seconds(self) -> float:
        return self._worker.busy_seconds

    async def compute_gradients(self, samples: list[Sample]) -> Metrics:
        """Leaves the step's gradients on the parameters. Sampling gets a turn between packs."""
        if not samples:
            return {"loss": 0.0}
        distinct = {image for each in samples for image in each.call.images.values()}
        images = [image.url if self._coordinator else image for image in distinct]
        while True:
            await self._everywhere(
                self._worker.begin, [plain(each) for each in samples], self.token_budget, images, self._trunks
            )
            if any(self._worker.packs["measure"]):
                await self._passes("measure")
                await self._everywhere(self._worker.sum_log_ratios)
            await self._passes("accumulate")
            reports = await self._everywhere(self._worker.finish)
            packs = [pack for hand in self._worker.packs["accumulate"] for pack in hand]
            if not any(report["out_of_memory"] for report in reports):
                return self._metrics(packs, reports)
            self._economise(packs)

    async def update(self, learning_rate: float) -> Metrics:
        """Publishes the next version. Without gradients, as after a flat step, its weights are the same."""
        norm = await self._read(self._worker.gradient_norm)
        if not math.isfinite(norm):
            raise CoppiceError(
                f"The gradient of step {self.models.policy.version + 1} is not finite, so it was not applied."
            )
        limit = self._config.optimizer.max_grad_norm or math.inf
        scale = limit / norm if norm > limit else 1.0
        update = asyncio.create_task(self._everywhere(self._worker.update, learning_rate, scale, alone=True))
        try:
            await asyncio.shield(update)
        except asyncio.CancelledError:
            await asyncio.gather(
                update, return_exceptions=True
            )  # A checkpoint may follow, and must not tear.
            raise
        return {"grad_norm": norm, "learning_rate": learning_rate, "images_encoded": self._newly_encoded()}

    def _newly_encoded(self) -> int | None:
        if not (vision := self.models.policy.vision) or not vision.encoded:
            return None
        before, self._encoded = self._encoded, vision.encoded
        return self._encoded - before

    async def canary(self) -> list[float]:
        """The logprobs of `CANARY_IDS[1:]`, in float32 at temperature 1."""
        return await self._read(self._worker.canary)

    async def image_canary(self, ids: list[int], url: str) -> list[float]:
        """As `canary`, of ids that hold the one image at this `data:` URL."""
        return await self._read(self._worker.image_canary, ids, url)

    async def whole_weights(self) -> dict[str, Tensor]:
        """The trainable parameters by name. Unless they are sharded these are no copies: an update changes them."""
        return await self._read(self._worker.whole_weights)

    async def whole_state(self) -> dict[str, Tensor]:
        """As `whole_weights`, of all that the policy's `state_dict` holds. Nothing else may ask the module for that."""
        return await self._read(self._worker.whole_state)

    async def save_adapter(self, folder: Path) -> None:
        await asyncio.to_thread(checkpoints.save_adapter, self.models, await self.whole_weights(), folder)

    async def write_checkpoint(self, manifest: Manifest, folder: Path) -> None:
        """Once this returns the weights may change, and `checkpoints.commit_folder` completes it."""
        weights = await (self.whole_weights() if self.models.adapter else self.whole_state())
        state = await self._read(self._worker.whole_optimizer_state)
        with awaiting("the writing of a checkpoint"):
            await asyncio.to_thread(checkpoints.write, self.models, weights, state, manifest, folder)

    async def watch(self) -> None:
        """Never returns, and raises as soon as another process fails. Without it, the next step does."""
        await (self._coordinator.watch() if self._coordinator else asyncio.Event().wait())

    async def _everywhere(self, command: Command[R], *arguments: Any, alone: bool = False) -> R:
        if self._coordinator:
            return await self._coordinator.run(command, *arguments, alone=alone)
        return await command(*arguments)

    async def _read(self, command: Command[R], *arguments: Any) -> R:
        """Unless the model is sharded the leader has all of it, even after the others have failed."""
        return await (self._everywhere(command, *arguments) if self._worker.sharded else command(*arguments))

    async def _passes(self, kind: str) -> None:
        most = max(len(hand) for hand in self._worker.packs[kind])
        # Sharded ranks keep step anyway, and a command for each pack lets readers of the weights in between.
        stride = 1 if self._worker.sharded else most
        for start in range(0, most, stride):
            await self._everywhere(self._worker.passes, kind, start, start + stride)

    def _economise(self, packs: list[Pack]) -> None:
        longest = max(pack.longest for pack in packs)
        sizes = (pack.padded_tokens if self.models.without_trees else pack.held for pack in packs)
        divisible = [size for size in sizes if size > longest]
        if not divisible and any(pack.trunk for pack in packs):
            # Its keys, values and their gradients are held whole, even under gradient checkpointing.
            self._trunks, self.token_budget = False, min(self._config.token_budget, longest)
            return
        if not divisible:
            raise OutOfMemory(
                f"The learner ran out of memory on single traces of up to {longest} "
                "tokens. Set gradient_checkpointing, lora or max_trace_tokens, or choose a smaller model."
            )
        self.token_budget = max(1, min(self.token_budget, max(divisible)) // 2)

    def _metrics(self, packs: list[Pack], reports: list[StepReport]) -> Metrics:
        sums: dict[str, float] = defaultdict(float)
        for name, value in (entry for report in reports for entry in report["sums"].items()):
            sums[name] += value
        paths = [path for pack in packs for path in pack.paths]
        trained = sum(len(sample.call.output_ids) for pack in packs for sample in pack.samples)
        as_rows = self.models.without_trees
        computed = sum(pack.padded_tokens for pack in packs) if as_rows else computed_tokens(packs)
        dense = sum(len(path.slots) for path in paths)
        rows = sorted_rows([sample for pack in packs for sample in pack.samples])
        flops = self._flops.training(((row.shared, len(row.tokens)) for row in rows), sums["logit_rows"])
        # Every device is held until the slowest is done.
        capacity = max(each["seconds"] for each in reports) * sum(each["peak_flops"] for each in reports)
        return {
            "loss": sums["loss"],
            **{
                name: sums[name] / trained
                for name in ("entropy", "logprob_gap", "clipped_share", "kl")
                if name in sums
            },
            "tokens_trained": trained,
            "tokens_computed": computed,
            "tokens_dense": dense,
            "packing_saved_share": 1 - computed / dense,
            "flops": flops,
            "flops_dense": self._flops.training(((0, len(path.slots)) for path in paths), trained),
            "mfu": flops / capacity,
        }
