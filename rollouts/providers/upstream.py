"""The providers that play on another project's servers. Only a job loads their clients, which need aiohttp."""

from contextlib import AbstractAsyncContextManager

from rollouts.providers.base import Provider, Resources
from rollouts.providers.nemo_gym.config import NemoGymSettings
from rollouts.providers.openenv.config import OpenEnvSettings
from rollouts.providers.openenv.harness.config import HarnessSettings
from rollouts.providers.openreward.config import OpenRewardSettings


class OpenEnvConfig(OpenEnvSettings):
    """An OpenEnv server: the model's replies are its actions, or the model calls its MCP tools."""

    def open(self, resources: Resources) -> AbstractAsyncContextManager[Provider]:
        from rollouts.providers.openenv.provider import open_openenv

        return open_openenv(self, resources)


class HarnessConfig(HarnessSettings):
    """An OpenEnv session factory: the model calls a session's tools, or the session runs an agent."""

    def open(self, resources: Resources) -> AbstractAsyncContextManager[Provider]:
        from rollouts.providers.openenv.harness.provider import open_harness

        return open_harness(self, resources)


class NemoGymConfig(NemoGymSettings):
    """NeMo Gym's agents run and score each task. Give Gym's config files, or the URL of a running agent."""

    def open(self, resources: Resources) -> AbstractAsyncContextManager[Provider]:
        from rollouts.providers.nemo_gym.provider import open_nemo_gym

        return open_nemo_gym(self, resources)


class OpenRewardConfig(OpenRewardSettings):
    """A server of the Open Reward Standard gives the tasks, the prompt, the tools and the reward."""

    def open(self, resources: Resources) -> AbstractAsyncContextManager[Provider]:
        from rollouts.providers.openreward.provider import open_openreward

        return open_openreward(self, resources)
