"""Takes a checkpoint through its stages: written, synced, renamed, published.

Only the first needs the weights. The rest go on beside training, from the page cache and so without a copy.
"""

import asyncio
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path

from rollouts.modeling.device import sparing_a_core
from rollouts.runtime.progress import awaiting
from trainer.learner import checkpoints
from trainer.learner.learner import Learner
from trainer.store.base import Store
from trainer.store.manifest import Manifest


class Saver:
    def __init__(
        self, learner: Learner, store: Store, folder_of: Callable[[int], Path], *, deterministic: bool
    ) -> None:
        self._learner, self._store, self._folder_of = learner, store, folder_of
        # The number of threads changes how sums round.
        self._busy = nullcontext if deterministic else sparing_a_core
        self.saved_step = learner.models.policy.version
        self._publishing: asyncio.Task[None] | None = None
        self._failed = asyncio.Event()

    async def save(self, manifest: Manifest) -> None:
        """Returns once the weights may change. A step is saved only once."""
        if manifest.step == self.saved_step:
            return
        await self.settled()
        folder = self._folder_of(manifest.step)
        with self._busy():
            await self._learner.write_checkpoint(manifest, folder)
        self.saved_step = manifest.step
        self._publishing = asyncio.create_task(self._publish(manifest.step, folder))

    async def settled(self) -> None:
        """Returns once all that was saved is published, or raises why it is not."""
        if self._publishing:
            await asyncio.shield(self._publishing)

    async def watch(self) -> None:
        """Never returns, and raises as soon as a checkpoint could not be published."""
        await self._failed.wait()
        await self.settled()

    async def _publish(self, step: int, folder: Path) -> None:
        try:
            with awaiting("the disk, to take a checkpoint"):
                await asyncio.to_thread(checkpoints.commit_folder, folder, self._busy)
            await self._store.record_checkpoint(step, folder)
        except Exception:
            self._failed.set()
            raise
