"""Warns of an environment whose exceptions are told to the model, when it does little but raise."""

from collections import deque
from collections.abc import Awaitable, Callable

from rollouts.crashes import note_crash
from rollouts.redaction import shortened

WINDOW = 32
NEARLY_ALL = 29


class ExceptionWatch:
    """Such rollouts are scored, so a broken server would otherwise look like a model that cannot play."""

    def __init__(self, notify: Callable[[str], Awaitable[None]]) -> None:
        self._notify = notify
        self._raised: deque[bool] = deque(maxlen=WINDOW)
        self._warned = False

    def step_worked(self) -> None:
        self._raised.append(False)

    async def step_raised(self, message: str) -> None:
        note_crash("environment", "exception", message)
        self._raised.append(True)
        if not self._warned and sum(self._raised) >= NEARLY_ALL:
            self._warned = True
            await self._notify(
                f"{sum(self._raised)} of the environment's last {len(self._raised)} steps raised an exception. "
                "The model is told, and its rollouts are scored. If the server is at fault, mend it or set "
                f"on_exception: retry. The latest: {shortened(message, 500)}"
            )
