"""Ends a run whose environment fails too often."""

from collections import Counter, deque

from rollouts.errors import CoppiceError

WINDOW = 64
MIN_ROLLOUTS = 16


class TooManyFaults(CoppiceError):
    """An environment is past its `max_error_rate`."""


class FaultWatch:
    """Watches one environment's latest rollouts, each counted once its retries are over."""

    def __init__(self, name: str, max_error_rate: float) -> None:
        self._name, self._max_error_rate = name, max_error_rate
        self._latest: deque[str | None] = deque(maxlen=WINDOW)

    def observe(self, error: str | None) -> None:
        self._latest.append(error)
        errors = [each for each in self._latest if each]
        if len(self._latest) >= MIN_ROLLOUTS and len(errors) > self._max_error_rate * len(self._latest):
            # The lines after the first are details, such as a log, which differ every time.
            headline, count = Counter(each.partition("\n")[0] for each in errors).most_common(1)[0]
            example = next(each for each in reversed(errors) if each.startswith(headline))
            raise TooManyFaults(
                f"Environment '{self._name}' failed in {len(errors)} of its last {len(self._latest)} rollouts, "
                f"which is above its max_error_rate. The commonest cause ({count} times): {example}"
            )
