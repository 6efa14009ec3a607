"""How many files and sockets this process may have open."""

import contextlib
import resource

RESERVED = 256
"""For the database, the engine, rewards and checkpoints."""
MOST = 2**16
"""Some programs close every descriptor up to the limit as they start, which a larger one makes slow."""


def spare_descriptors() -> int:
    """Raises the soft limit first, as far as the hard one allows."""
    soft, hard = (MOST if each < 0 else each for each in resource.getrlimit(resource.RLIMIT_NOFILE))
    if soft < (wanted := min(hard, MOST)):
        with contextlib.suppress(ValueError, OSError):
            resource.setrlimit(
                resource.RLIMIT_NOFILE, (wanted, resource.getrlimit(resource.RLIMIT_NOFILE)[1])
            )
            soft = wanted
    return max(0, soft - RESERVED)
