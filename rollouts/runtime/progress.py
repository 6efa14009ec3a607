"""What this process is waiting for, and how often it has moved. Whoever watches it reads both from another thread."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field


@dataclass
class Progress:
    moves: int = 0
    """Rises whenever a piece of work is done. Only a change means anything."""
    polls: int = 0
    """Rises whenever it has looked for something to do."""
    awaited: dict[object, tuple[str, bool]] = field(default_factory=dict)

    def counts(self) -> dict[str, int]:
        """How many there are of each thing: the oldest first, but causes before what only waits for them."""
        ordered = sorted(self.awaited.copy().values(), key=lambda each: each[1])
        return dict(Counter(what for what, _ in ordered))


progress = Progress()


def moved() -> None:
    progress.moves += 1


@contextmanager
def awaiting(what: str, *, waits_for_others: bool = False) -> Iterator[None]:
    """Names a piece of work while it lasts. `what` completes "It awaits ...", and holds no secret."""
    progress.awaited[key := object()] = what, waits_for_others
    try:
        yield
    finally:
        del progress.awaited[key]
        moved()
