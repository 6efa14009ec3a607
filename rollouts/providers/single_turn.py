"""One prompt, one reply."""

from contextlib import AbstractAsyncContextManager, nullcontext
from typing import ClassVar, Literal

from rollouts.policy import Policy
from rollouts.prompts.templates import offered_tools
from rollouts.providers.base import Provider, ProviderSettings, Resources
from rollouts.types import Outcome, Task


class SingleTurnConfig(ProviderSettings):
    """The model answers the prompt once."""

    kind: Literal["single_turn"] = "single_turn"
    descriptors_per_rollout: ClassVar[int] = 0

    def open(self, resources: Resources) -> AbstractAsyncContextManager[Provider]:
        return nullcontext(SingleTurn())


class SingleTurn(Provider):
    async def play(self, task: Task, policy: Policy) -> Outcome:
        reply = await policy.chat(task.messages, tools=offered_tools(task.row))
        return Outcome([*task.messages, reply.message], reply.finish_reason)
