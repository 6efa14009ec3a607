"""Offers each rollout to an agent, and waits for its reward."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, nullcontext
from typing import ClassVar, Literal

import aiohttp
from pydantic import Field

from rollouts.errors import CoppiceError
from rollouts.images.content import openai_messages
from rollouts.policy import Policy
from rollouts.prompts.templates import messages_for_agent
from rollouts.providers.base import Provider, ProviderSettings, Resources
from rollouts.providers.external.claim import Claim
from rollouts.providers.external.desk import Desk
from rollouts.types import Outcome, Task

ONLY_IN_A_RUN = "Its episodes are played by your own agent, which can claim them only from a run."


class ExternalConfig(ProviderSettings):
    """Your agent runs in your own process: it claims a task, calls the model, and sends a reward."""

    kind: Literal["external"] = "external"
    needs_prompt: ClassVar[bool] = False
    has_reward: ClassVar[bool] = True
    descriptors_per_rollout: ClassVar[int] = 3
    claim_seconds: float = Field(300, ge=1, le=604_800)
    """A claim lapses this long after its last model call or renewal, and its task is offered again."""

    def open(self, resources: Resources) -> AbstractAsyncContextManager[Provider]:
        return open_external(self, resources)


@asynccontextmanager
async def open_external(config: ExternalConfig, resources: Resources) -> AsyncIterator[Provider]:
    await resources.gateway.origin()
    connector = aiohttp.UnixConnector(str(resources.gateway.socket_path), limit=0)
    async with (
        aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout()) as session,
        resources.open_desk() if resources.open_desk else nullcontext() as desk,
    ):
        yield External(config, resources, session, desk)


class External(Provider):
    def __init__(
        self, config: ExternalConfig, resources: Resources, session: aiohttp.ClientSession, desk: Desk | None
    ) -> None:
        self._config, self._gateway, self._session, self._desk = config, resources.gateway, session, desk

    async def ready(self) -> None:
        if self._desk:
            await self._desk.next_agent()

    async def play(self, task: Task, policy: Policy) -> Outcome:
        if not self._desk:
            raise CoppiceError(ONLY_IN_A_RUN)
        async with self._gateway.access(policy) as access:
            claim = Claim(access, self._session, self._config.claim_seconds)
            shown = {
                "task": task.row,
                "messages": openai_messages(messages_for_agent(task)),
                "model": access.model,
                "seed": task.seed,
                "held_out": task.held_out,
                "claim_seconds": self._config.claim_seconds,
            }
            async with self._desk.lend(claim, shown):
                await claim.hold()
        return claim.outcome()

    async def check(self) -> str:
        return f"There is nothing to connect to. {ONLY_IN_A_RUN}"
