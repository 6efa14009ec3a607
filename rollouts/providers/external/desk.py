"""What the `external` provider needs of the service."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from typing import Any, Protocol, TypeAlias

from rollouts.providers.external.claim import Claim


class Desk(Protocol):
    """Where agents ask for tasks."""

    async def next_agent(self) -> None:
        """Returns once an agent waits for a task. The next `lend` goes to it."""

    def lend(self, claim: Claim, shown: dict[str, Any]) -> AbstractAsyncContextManager[None]:
        """Gives that agent the claim, and passes its requests on while the block lasts. May raise `Abandoned`."""


OpenDesk: TypeAlias = Callable[[], AbstractAsyncContextManager[Desk]]
