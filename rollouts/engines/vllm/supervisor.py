"""Keeps one server alive and at the weights that the run wants.

One task does all that changes the server, in turn: it brings it up, installs new weights, unloads old
adapters and reads its load. Calls go straight to the server whenever that task has left a `stamp`.
"""

import asyncio
import contextlib
import time
from collections.abc import Callable
from dataclasses import replace

from rollouts.engines.base import Request
from rollouts.engines.vllm.client import Client, Refused, ServerLost
from rollouts.engines.vllm.completions import Stamp, complete
from rollouts.engines.vllm.images import NO_BIDIRECTIONAL_ATTENTION, ImageCalls
from rollouts.engines.vllm.inspection import Traits, inspect_server, own_traits
from rollouts.engines.vllm.load import ServerLoad
from rollouts.engines.vllm.process import VllmProcess
from rollouts.engines.vllm.serving import Serving
from rollouts.engines.vllm.updates import Updater, WeightsGone
from rollouts.engines.weight_check import ROUNDING, WeightCheck
from rollouts.engines.weights import Weights
from rollouts.errors import CoppiceError
from rollouts.types import Call

POLL_SECONDS = 0.25
START_SECONDS = 1800.0
"""A large model takes minutes to load and compile."""
ATTACH_SECONDS, RETURN_SECONDS = 60.0, 900.0
RELEASE_SECONDS = 5
MAX_LOSSES_AN_HOUR = 3
BASE = Weights(0, "", None, is_adapter=False)


class ServerSupervisor:
    def __init__(
        self, serving: Serving, client: Client, process: VllmProcess | None, on_change: Callable[[], None]
    ) -> None:
        self._serving, self._client, self._process, self._on_change = serving, client, process, on_change
        self.traits: Traits | None = None
        self.held: Weights | None = None
        """What the server has proved that it holds."""
        self.missed: tuple[Weights, WeightsGone] | None = None
        """Weights that were deleted before the server could read them."""
        self.failure: Exception | None = None
        self._wanted, self._wake = BASE, asyncio.Event()
        self._stamp: Stamp | None = None
        self._calls: dict[asyncio.Timeout, Stamp] = {}
        self._load = ServerLoad(client, serving.config.max_batch)
        self._watch: WeightCheck | None = None
        self._updater: Updater | None = None
        self._losses: list[float] = []
        self._has_served = False
        self._images: ImageCalls | None = None
        self._needs_images = False

    @property
    def load(self) -> float | None:
        """The share of its limit that is in flight, or None if it takes no call now."""
        share, is_fit = len(self._calls) / self._load.limit, self._images or not self._needs_images
        return share if self._stamp and is_fit and share < 1 else None

    def want(self, weights: Weights) -> None:
        self._wanted = weights
        self._wake.set()

    async def sample(self, request: Request) -> Call:
        """Raises `ServerLost` if the call is worth sending again. Closing the connection aborts it."""
        if (stamp := self._stamp) is None:
            raise ServerLost("it takes no calls now")
        if request.images and not self._images:
            self._needs_images = True
            self._wake.set()
            raise ServerLost("it is being made ready for images")
        try:
            async with asyncio.timeout(None) as deadline:  # `_shut` sets it, as `ServerLoad` sees a stall.
                self._calls[deadline] = stamp
                try:
                    if request.images and self._images:
                        return await self._images.complete(request, stamp)
                    return await complete(self._client, request, stamp)
                finally:
                    self._calls.pop(deadline, None)
                    self._on_change()
        except TimeoutError:
            raise ServerLost("it was lost in mid-call") from None
        except Refused as error:
            if error.status == 404:  # It has come back without its adapter, as `ServerLoad` is about to tell.
                raise ServerLost(str(error)) from None
            raise

    async def run(self) -> None:
        """Until it is cancelled, or sets `failure`."""
        try:
            while True:
                try:
                    await self._serve(await self._bring_up())
                    await self._turn_to_images()
                except ServerLost as loss:
                    await self._note_loss(loss)
        except Exception as error:
            self.failure = error
        finally:
            self._shut()

    async def release(self) -> None:
        """Call it once `run` has ended."""
        self.failure = self.failure or CoppiceError(f"{self._client.title} has been closed.")
        self._on_change()
        if self._process:
            await self._process.stop()
        elif self._updater:
            with contextlib.suppress(CoppiceError, TimeoutError):
                async with asyncio.timeout(RELEASE_SECONDS):
                    await self._updater.clear_leftovers()

    async def _bring_up(self) -> Updater:
        if self._process:
            await self._process.stop()
            self._process.start()
        await self._until_healthy()
        traits = (
            own_traits(self._serving) if self._process else await inspect_server(self._client, self._serving)
        )
        self.traits = traits
        if self._serving.takes_images and (processor := self._serving.processor):
            if processor.family.is_bidirectional and not traits.is_on_gpu:
                raise CoppiceError(f"{self._client.title} cannot take images: {NO_BIDIRECTIONAL_ATTENTION}.")
            self._images = ImageCalls(self._client, processor, traits.dtype)
        # An 8-bit cache rounds more coarsely than any arithmetic does.
        tolerance = 2 * ROUNDING["bfloat16"] if traits.has_rounded_cache else ROUNDING[traits.dtype]
        self._watch = self._watch or WeightCheck(self._client.title, tolerance)
        self._updater = Updater(self._client, traits, self._watch)
        self._load = ServerLoad(self._client, self._serving.config.max_batch)
        await self._load.read(0)
        await self._updater.allow_probes()
        if not self._process:
            await self._updater.clear_leftovers()
        return self._updater

    async def _until_healthy(self) -> None:
        seconds = START_SECONDS if self._process else RETURN_SECONDS if self.traits else ATTACH_SECONDS
        deadline = time.monotonic() + seconds
        while True:
            try:
                await self._client.get("/health")
                return
            except ServerLost as loss:
                if self._process and self._process.ending():
                    raise
                if time.monotonic() > deadline:
                    cause = f"its last output was: {self._process.last_words()}" if self._process else loss
                    raise CoppiceError(
                        f"{self._client.title} was not up after {seconds:g} s: {cause}"
                    ) from None
            await asyncio.sleep(POLL_SECONDS)

    async def _turn_to_images(self) -> None:
        """A run on text never pays for the vision encoder, and nothing tells that a tool will return an image."""
        if not self._serving.processor:
            raise CoppiceError(f"{self._client.title} was sent an image, and its model reads only text.")
        self._shut()
        self._serving = replace(self._serving, takes_images=True)
        if self._process:
            self._process.change(self._serving)
            await self._serving.notify(
                "The first image has come, so vLLM is started again with its vision encoder."
            )

    async def _serve(self, updater: Updater) -> None:
        """Returns only for an image that the server cannot take yet."""
        await self._reinstall(updater)
        while self._images or not self._needs_images:
            self._wake.clear()
            if self.held is not self._wanted:
                await self._reinstall(updater)
            await updater.unload_all_but(
                {each.model for each in (self._stamp, *self._calls.values()) if each}
            )
            await self._load.read(len(self._calls))
            self._on_change()
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._wake.wait(), POLL_SECONDS)

    async def _reinstall(self, updater: Updater) -> None:
        """If the learner has moved on while the server was away, its next weights are about to come."""
        while True:
            self._wake.clear()
            wanted = self._wanted
            try:
                return await self._install(updater)
            except WeightsGone as gone:
                self.missed = wanted, gone
                self._on_change()
                try:
                    await asyncio.wait_for(self._wake.wait(), RETURN_SECONDS)
                except TimeoutError:
                    raise gone from None

    async def _install(self, updater: Updater) -> None:
        weights = self._wanted
        if self._stamp and self.held and self.held.name == weights.name:
            self._stamp = replace(self._stamp, version=weights.version)
        else:
            if not weights.is_adapter:
                self._stamp = None  # Calls wait here, to take the new version when they are sent.
            self._stamp = await updater.install(weights)
        self.held, self._has_served = weights, True
        self._on_change()

    async def _note_loss(self, loss: ServerLost) -> None:
        self._shut()
        await asyncio.sleep(POLL_SECONDS)  # Its connections close before its end can be seen.
        title, now = self._client.title, time.monotonic()
        cause = self._process.explain(loss) if self._process else str(loss)
        if not self._has_served:
            raise CoppiceError(f"{title} did not start: {cause}")
        self._losses = [now, *(moment for moment in self._losses if now - moment < 3600)]
        if len(self._losses) > MAX_LOSSES_AN_HOUR:
            raise CoppiceError(
                f"{title} was lost {len(self._losses)} times within an hour. At the last, {cause}"
            )
        remedy = (
            "It is started again" if self._process else f"The run waits up to {RETURN_SECONDS:g} s for it"
        )
        await self._serving.notify(
            f"{title} was lost at version {self._wanted.version}: {cause.rstrip('.')}. {remedy}, it is given "
            "the current weights, and the calls that were in flight are sampled again."
        )

    def _shut(self) -> None:
        """Takes no more calls, and ends those in flight."""
        self._stamp = self.held = None
        while self._calls:
            self._calls.popitem()[0].reschedule(0)
        if self._updater:
            self._updater.close()
        if self._images:
            self._images.close()
        self._on_change()
