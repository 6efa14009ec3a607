"""Answers chat requests from a checkpoint, or from the model that its run began with."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, NamedTuple

import aiohttp
import torch

from rollouts.chat.format import ChatFormat
from rollouts.engines.torch_replica import TorchReplica
from rollouts.errors import CoppiceError
from rollouts.gateway.chosen_sampling import chosen_sampling
from rollouts.gateway.dialect import Dialect
from rollouts.gateway.fields import Fields
from rollouts.gateway.refusals import Refusal
from rollouts.gateway.server import Gateway
from rollouts.modeling.device import device_kind, on_device
from rollouts.modeling.files import model_folder
from rollouts.policy import Policy, Sampler
from trainer.config.run import ModelSettings
from trainer.jobs.assembly import load_chat
from trainer.learner.base_identity import check_base, check_checkpoint
from trainer.learner.models import held_as_trained, load_frozen
from trainer.store.manifest import read_manifest


class Answer(NamedTuple):
    status: int
    content_type: str
    text: str


class ServedModels:
    def __init__(
        self, config: ModelSettings, checkpoint: Path, gateway: Gateway, session: aiohttp.ClientSession
    ) -> None:
        self._config, self._checkpoint, self._gateway, self._session = config, checkpoint, gateway, session
        self._loaded: dict[bool, tuple[TorchReplica, ChatFormat]] = {}
        self._loading = asyncio.Lock()

    async def load(self, *, base: bool) -> tuple[TorchReplica, ChatFormat]:
        """The base model takes memory only once it is asked for."""
        if base not in self._loaded:
            async with self._loading:
                self._loaded[base] = self._loaded.get(base) or await self._load(base)
        return self._loaded[base]

    async def answer(self, route: str, body: dict[str, Any]) -> Answer:
        """`route` is one of the gateway's, such as `chat/completions`."""
        try:
            sampling, seed = chosen_sampling(Fields(body))
            engine, chat = await self._usable(base=body.get("model") == "base")
        except Refusal as refusal:
            return Answer(refusal.status, "application/json", json.dumps(Dialect.error(refusal)))
        async with self._gateway.access(Policy(Sampler(engine, chat, sampling), seed)) as access:
            headers = {"Authorization": f"Bearer {access.key}"}
            async with self._session.post(
                f"http://gateway/v1/{route}", json=body, headers=headers
            ) as response:
                return Answer(response.status, response.content_type, await response.text())

    async def _usable(self, *, base: bool) -> tuple[TorchReplica, ChatFormat]:
        try:
            return await self.load(base=base)
        except (CoppiceError, MemoryError, RuntimeError) as error:  # The checkpoint is served all the same.
            cause = str(error).partition("\n")[0]
            raise Refusal(424, "model_unavailable", f"The base model could not be loaded. {cause}") from None

    async def _load(self, base: bool) -> tuple[TorchReplica, ChatFormat]:
        config, folder = self._config, self._checkpoint
        await asyncio.to_thread(check_base if base else check_checkpoint, folder)
        if base:
            folder = await asyncio.to_thread(model_folder, config.model, read_manifest(folder).model_revision)
        device, held = torch.device(device_kind(config.device)), held_as_trained(self._checkpoint)
        model = await on_device(load_frozen, folder, config.model, config, device, held)
        return TorchReplica(model, config.engine), await load_chat(folder, config)


@asynccontextmanager
async def open_served(config: ModelSettings, checkpoint: Path) -> AsyncIterator[ServedModels]:
    async with Gateway() as gateway:
        await gateway.origin()
        connector = aiohttp.UnixConnector(str(gateway.socket_path), limit=0)
        # The caller sets the deadline.
        async with aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout()) as session:
            served = ServedModels(config, checkpoint, gateway, session)
            await served.load(base=False)
            yield served
