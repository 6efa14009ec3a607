"""The settings of the `external` provider."""

from contextlib import AbstractAsyncContextManager
from typing import ClassVar, Literal

from pydantic import Field

from rollouts.providers.base import Provider, ProviderSettings, Resources


class ExternalConfig(ProviderSettings):
    """Your agent runs in your own process: it claims a task, calls the model, and sends a reward."""

    kind: Literal["external"] = "external"
    needs_prompt: ClassVar[bool] = False
    has_reward: ClassVar[bool] = True
    descriptors_per_rollout: ClassVar[int] = 3
    claim_seconds: float = Field(300, ge=1, le=604_800)
    """A claim lapses this long after its last model call or renewal, and its task is offered again."""

    def open(self, resources: Resources) -> AbstractAsyncContextManager[Provider]:
        from rollouts.providers.external.provider import open_external

        return open_external(self, resources)
