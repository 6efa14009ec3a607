"""The settings of the `nemo_gym` provider."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from rollouts.providers.base import ProviderSettings

Url = Annotated[str, Field(pattern=r"^https?://\S+$")]


class NemoGymSettings(ProviderSettings):
    kind: Literal["nemo_gym"] = "nemo_gym"
    needs_prompt: ClassVar[bool] = False
    has_reward: ClassVar[bool] = True
    configs: list[str] = []
    """Gym config files whose servers to start, such as `resources_servers/mcqa/configs/mcqa.yaml`."""
    python: str | None = None
    """With `configs`: the worker's interpreter that has nemo-gym. Its servers run outside the sandbox."""
    directory: str | None = None
    """With `configs`: a folder on the worker with your own configs, servers and data. It is searched first."""
    overrides: dict[str, Any] = {}
    """With `configs`: values to merge over them. `${oc.env:NAME}` reads the environment's secret NAME."""
    start_timeout: float = Field(300, gt=0, le=86_400)
    """With `configs`: seconds that reading them, and then starting a server, may each take."""
    url: Url | None = None
    """A running agent server. With `agent_urls`, it gets only the rows that name no agent."""
    agent_urls: dict[str, Url] = {}
    """Running agent servers, by the name that a row gives in `agent_ref`."""
    gateway_key_secret: str | None = None
    """With running servers: the name of the environment's secret that Gym has as its `policy_api_key`."""
    idle_timeout: float = Field(600, gt=0, le=604_800)
    """Seconds that an agent may go without calling the model or answering, before it counts as stuck."""

    @model_validator(mode="after")
    def _has_one_source(self) -> Self:
        if bool(self.configs) == bool(self.url or self.agent_urls):
            raise ValueError("Give either configs to start, or the url or agent_urls of running agents.")
        needed = "python" if self.configs else "gateway_key_secret"
        if not getattr(self, needed):
            raise ValueError(f"With {'configs' if self.configs else 'running agents'}, {needed} is required.")
        for unused in ["gateway_key_secret"] if self.configs else ["python", "directory", "overrides"]:
            if getattr(self, unused):
                raise ValueError(f"{unused} does not apply {'with' if self.configs else 'without'} configs.")
        return self

    @property
    def has_tasks(self) -> bool:
        return bool(self.configs)
