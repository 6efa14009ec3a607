"""What this process is waiting for, and how often it has moved. Whoever watches it reads both from another thread."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field


@dataclass
class Progress:
    moves: int = 0
    """Rises whenever a piece of work is done. Only a change means anything."""
    polls: int = 0
    """Rises whenever it has looked for something to do."""
    awaited: dict[object, str] = field(default_factory=dict)


progress = Progress()


def moved() -> None:
    progress.moves += 1


@contextmanager
def awaiting(what: str) -> Iterator[None]:
    """Names a piece of work while it lasts. `what` completes "It awaits ...", and holds no secret."""
    progress.awaited[key := object()] = what
    try:
        yield
    finally:
        del progress.awaited[key]
        moved()
