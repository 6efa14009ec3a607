"""What every provider offers, and what it is given."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar

from rollouts.policy import Policy
from rollouts.schema import Settings
from rollouts.types import Outcome, Row, Task

if TYPE_CHECKING:
    from rollouts.gateway.server import Gateway
    from rollouts.providers.external.desk import OpenDesk


@dataclass(frozen=True)
class Resources:
    """What a run lends to a provider."""

    gateway: "Gateway"
    """`async with gateway.access(policy) as access` gives a `url`, `key` and `model` for one rollout."""
    secrets: Mapping[str, str]
    """The environment's secrets, by name."""
    notify: Callable[[str], Awaitable[None]]
    """Shows a notice on the run's page."""
    open_desk: "OpenDesk | None" = None
    """Reaches the agents that claim tasks over REST. Only a run has one."""


class Provider(ABC):
    """Plays tasks, many at once."""

    @abstractmethod
    async def play(self, task: Task, policy: Policy) -> Outcome:
        """Plays one episode, and leaves nothing running when it returns or is cancelled.

        What the model does wrong belongs in the outcome, to be scored. Raise `InfrastructureError` for a
        fault that is not the model's: the episode is then played again. Any other exception fails the run.
        """

    async def ready(self) -> None:  # noqa: B027
        """Waits until one more episode can begin. This does not count towards its `rollout_timeout`."""

    async def tasks(self, *, held_out: bool) -> list[Row]:
        """The provider's own tasks, for an environment without a dataset."""
        return []

    async def check(self) -> str:
        """For a connection test: exercises what it can without a model, and says what it found."""
        return "It is ready."


class ProviderSettings(Settings):
    """A provider's typed settings. Subclasses set `kind: Literal["name"] = "name"`."""

    kind: str
    needs_prompt: ClassVar[bool] = True
    """False if the provider can begin a conversation itself. `Task.messages` may then be empty."""
    descriptors_per_rollout: ClassVar[int] = 2
    """Open files and sockets. Fewer rollouts are played at once if the process may not have so many."""

    @property
    def has_tasks(self) -> bool:
        """Whether `Provider.tasks` can stand in for a dataset."""
        return False

    @property
    def has_reward(self) -> bool:
        """Whether outcomes carry a `reward`."""
        return False

    @property
    def longest_seconds(self) -> float:
        """How long its own deadlines let an agent and its verifier take, if it has any."""
        return 0

    @abstractmethod
    def open(self, resources: Resources) -> AbstractAsyncContextManager[Provider]:
        """Starts what the provider needs for a whole run. Raises `CoppiceError` if it cannot."""
