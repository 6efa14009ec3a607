"""How a job's subprocess takes SIGTERM, by which its supervisor asks it to end."""

import asyncio
import signal
from collections.abc import Coroutine
from typing import Any


async def unless_terminated(work: Coroutine[Any, Any, None]) -> bool:
    task = asyncio.create_task(work)
    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGTERM, task.cancel)
    await asyncio.wait([task])
    loop.remove_signal_handler(signal.SIGTERM)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A late pause must not undo how the run has ended.
    if not task.cancelled():
        task.result()
    return not task.cancelled()
