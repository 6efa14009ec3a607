"""Puts weights into one life of one server, and has it prove that it took them."""

import contextlib
from collections.abc import AsyncIterator, Collection
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rollouts.engines.vllm.client import ANSWER_SECONDS, Client, Refused
from rollouts.engines.vllm.command import EXTENSION
from rollouts.engines.vllm.completions import (
    ADAPTER_NAME,
    Stamp,
    canary_body,
    free_adapter_name,
    new_label,
    read_canary,
)
from rollouts.engines.vllm.inspection import Traits
from rollouts.engines.weight_check import StaleWeights, WeightCheck
from rollouts.engines.weights import Weights
from rollouts.errors import CoppiceError

if TYPE_CHECKING:
    from rollouts.engines.vllm.broadcast import Broadcaster


class WeightsGone(CoppiceError):
    """The learner has moved on: the folder is deleted, or the tensors hold other values."""


def check_present(weights: Weights) -> None:
    """vLLM dies of a folder without weights."""
    if weights.folder and weights.tensors is None and not any(weights.folder.glob("*.safetensors")):
        raise WeightsGone(f"The weights of version {weights.version} are not in {weights.folder}.")


class Updater:
    def __init__(self, client: Client, traits: Traits, watch: WeightCheck) -> None:
        self._client, self._traits, self._watch = client, traits, watch
        self._adapters = {name for name in traits.adapters if ADAPTER_NAME.fullmatch(name)}
        self._broadcaster: Broadcaster | None = None
        self._may_be_changed = False
        self._extension: dict[str, Any] = {}
        """What the extension says of itself. An attached server's may be an older copy, which says nothing."""

    async def allow_probes(self) -> None:
        if self._traits.has_extension:
            self._extension = (await self._client.call_workers("coppice_allow_probes"))[0]

    async def clear_leftovers(self) -> None:
        """An earlier run may have left an attached server paused, or with weights of its own."""
        await self._client.post("/resume", seconds=ANSWER_SECONDS)
        await self.unload_all_but(())
        self._may_be_changed = True

    async def install(self, weights: Weights) -> Stamp:
        check_present(weights)
        label, is_summed = new_label(weights.version), False
        if weights.is_full:
            async with self._paused(label):
                is_summed = await self._replace(weights)
        elif self._may_be_changed:
            async with self._paused(label):
                await self._restore()
        stamp = Stamp(weights.version, self._traits.model, label)
        if weights.is_adapter and weights.folder:
            stamp = Stamp(
                weights.version, await self._add_adapter(weights.folder.absolute()), label, is_adapter=True
            )
        await self._verify(weights, stamp, is_summed)
        return stamp

    async def unload_all_but(self, in_use: Collection[str]) -> None:
        for name in self._adapters.difference(in_use):
            with contextlib.suppress(Refused):  # It is gone already.
                await self._client.post("/v1/unload_lora_adapter", {"lora_name": name}, ANSWER_SECONDS)
            self._adapters.remove(name)

    def close(self) -> None:
        if self._broadcaster:
            self._broadcaster.close()
            self._broadcaster = None

    @contextlib.asynccontextmanager
    async def _paused(self, label: str) -> AsyncIterator[None]:
        """Calls in flight keep their place and their cache. After a failure they must not go on."""
        await self._client.post("/pause?mode=keep&clear_cache=false")
        yield
        await self._client.post("/update_weight_version", {"new_version": label})
        await self._client.post("/resume")

    async def _add_adapter(self, folder: Path) -> str:
        self._adapters.add(name := free_adapter_name(self._adapters))
        await self._client.post("/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(folder)})
        if self._extension.get("lists_ignored_layers"):
            # In 16 bits no probe would notice. Each stage of a pipeline rightly ignores the others' layers.
            answers = await self._client.call_workers("coppice_ignored_layers")
            if ignored := sorted(set.intersection(*(set(each["layers"]) for each in answers))):
                raise StaleWeights(
                    f"{self._client.title} would ignore the adapter's weights for {len(ignored)} of its layers, "
                    f"such as {ignored[0]}. Leave those out of lora.target_modules, or use another release of vLLM."
                )
        return name

    async def _restore(self) -> None:
        if self._traits.has_extension:
            await self._client.call_workers("coppice_restore")
        else:
            await self._client.call_workers("reload_weights", weights_path=self._traits.source)
        self._may_be_changed = False

    async def _replace(self, weights: Weights) -> bool:
        """Returns whether a checksum has shown that the weights arrived."""
        self._may_be_changed, expected = True, weights.checksum
        folder = weights.folder and weights.folder.absolute()
        if weights.tensors is not None:
            from rollouts.engines.vllm.broadcast import Broadcaster  # Nothing else here needs torch.

            self._broadcaster = self._broadcaster or Broadcaster(
                self._client, self._traits, self._extension.get("nccl")
            )
            expected, answers = await self._broadcaster.send(weights.tensors)
            if weights.checksum not in (None, expected):
                raise WeightsGone(f"The tensors of version {weights.version} changed before they were sent.")
        elif self._traits.has_extension:
            answers = await self._client.call_workers("coppice_load_folder", folder=folder)
        else:
            await self._client.call_workers("reload_weights", weights_path=folder)
            return False
        if wrong := [each["checksum"] for each in answers if expected not in (None, each["checksum"])]:
            raise StaleWeights(
                f"{self._client.title} did not take the weights of version {weights.version}: what it loaded "
                f"has the checksum {wrong[0]}, where the learner's have {expected}."
            )
        return expected is not None

    async def _verify(self, weights: Weights, stamp: Stamp, is_summed: bool) -> None:
        try:
            body = canary_body(stamp, urgent=self._traits.has_priorities)
            found = read_canary((await self._client.post_json("/v1/completions", body))["choices"][0])
        except Refused as error:
            raise StaleWeights(f"The weights of version {weights.version} cannot be used. {error}") from None
        if not (weights.is_full or stamp.is_adapter):
            self._watch.note_base(found)
        is_rounded = {self._traits.dtype, weights.rounding} != {"float32"}
        try:
            self._watch.check(weights, found, may_round_away=is_summed and is_rounded)
        except StaleWeights as error:
            if weights.is_full and not self._traits.has_extension:
                advice = f"vLLM's own reload can miss a tied head: start it with --worker-extension-cls {EXTENSION}."
                raise StaleWeights(f"{error} {advice}") from None
            raise
