"""A rank other than the first: `python -m trainer.learner.rank_main PARENT_PID HOST:PORT RANK`."""

import asyncio
import os
import signal
import sys
import threading
import time


def main(parent: str, address: str, rank: str) -> None:
    # A pause is meant for the leader, which needs this process in order to save.
    for number in (signal.SIGTERM, signal.SIGINT):
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_end_with_parent, args=[int(parent)], daemon=True).start()
    from trainer.learner.rank_loop import follow  # It takes seconds, and the above must not wait.

    asyncio.run(follow(address, int(rank)))


def _end_with_parent(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.1)
    os._exit(1)


if __name__ == "__main__":
    main(*sys.argv[1:])
